"""What a report reads from a run, arranged for look-up, for binning and for paired comparisons."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from locos._detectors import DETECTORS, main_of, rankers
from locos._errors import InputError
from locos._names import (
    CIRCUIT,
    CONTROLS,
    INTACT,
    KEEP_ONLY,
    NO_HEAD,
    NO_NEEDLE,
    PROBES,
    RANDOM_CONTROLS,
    TEXT,
    UNANSWERABLE,
    parent_task,
    parse_ranking,
    parse_task,
)
from locos._report.formatting import printable
from locos._run.analysis import BY_ACCURACY, is_untagged, parametric_rows, pooled
from locos._run.folder import Run
from locos._run.records import CUT, AblationOutput, AblationRow, Estimate, Sender, TrialRecord
from locos._run.scores import Scores
from locos._stats import Difference, paired_mean, proportion_interval

# The metrics that each reply has, and so can be compared trial by trial.
GRADED = ("accuracy", "rouge_l", "gold_logprob")
# A ranking, and how many of its heads were ablated.
TopK = tuple[str, int]
# By trial id, one reply for each random draw of heads.
Replies = dict[str, list[AblationOutput]]
# Prompts that were built to one length differ by up to this ratio.
_ONE_LENGTH = 1.25
_MOST_LENGTHS = 6
_LENGTH_RANGES = 4
# With five, each depth of a grid of 0, 25, 50, 75 and 100% has a bin of its own.
_DEPTHS = 5


def unique(names: Iterable[str]) -> list[str]:
    """Without repeats, in order of first appearance."""
    return list(dict.fromkeys(names))


def controls_for(heads: str, names: Sequence[str], kinds: Sequence[str] = CONTROLS) -> list[str]:
    """For each kind of control, the one made for this ranking (bottom:wu), or else the default."""
    return [own if (own := f"{kind}:{heads}") in names else kind for kind in kinds]


def length_bins(prompt_tokens: ArrayLike) -> dict[str, np.ndarray]:
    """By label, a mask of trials for each length they were built to, or for steps of log length."""
    tokens = np.maximum(prompt_tokens, 1)
    sizes = np.unique(tokens)
    lengths = np.split(sizes, np.flatnonzero(sizes[1:] > 1.1 * sizes[:-1]) + 1)
    if len(lengths) <= _MOST_LENGTHS and all(own[-1] <= _ONE_LENGTH * own[0] for own in lengths):
        return {f"{float(f'{own[-1]:.2g}'):,.0f}": np.isin(tokens, own) for own in lengths}
    index = np.digitize(tokens, np.geomspace(sizes[0], sizes[-1], _LENGTH_RANGES + 1)[1:-1])
    masks = [index == i for i in np.unique(index)]
    return {f"{tokens[mask].min():,}–{tokens[mask].max():,}": mask for mask in masks}


def depth_bins(depths: ArrayLike) -> dict[str, np.ndarray]:
    """By label, a mask of trials for each range of depths that has any."""
    index = np.minimum(np.multiply(depths, _DEPTHS).astype(int), _DEPTHS - 1)
    step = 100 // _DEPTHS
    return {f"{i * step}–{(i + 1) * step}%": index == i for i in np.unique(index)}


class Paired(NamedTuple):
    """A metric as [trials, sets of heads], on the trials that were answered under every set."""

    values: np.ndarray
    groups: list[str]
    seed: int
    # Whether the metric lies between 0 and 1.
    is_share: bool = False

    def contrast(self, weights: Sequence[float] | np.ndarray) -> Difference:
        """The mean over trials of a weighted sum of the sets, with its interval and p-value."""
        # Weights that cancel must give 0, not a rounding error with a sign.
        sums = np.round(self.values @ np.asarray(weights), 12)
        limits = float(np.minimum(weights, 0).sum()), float(np.maximum(weights, 0).sum())
        return paired_mean(sums, self.groups, self.seed, limits if self.is_share else None)


class ModeResults:
    """The rows and outputs of one ablation mode, with those of the intact model."""

    def __init__(
        self, mode: str, rows: Sequence[AblationRow], outputs: Sequence[AblationOutput], seed: int
    ) -> None:
        self.mode, self.seed = mode, seed
        # Under keep-only, k counts the heads that are spared, so higher accuracy is the effect.
        self.keeps = mode == KEEP_ONLY
        self.rows = [row for row in rows if row.mode == mode or row.heads == INTACT]
        self._curves: dict[tuple[str, str, str], dict[int, AblationRow]] = defaultdict(dict)
        for row in sorted(self.rows, key=lambda row: row.k):
            self._curves[row.task, row.heads, row.metric][row.k] = row
        self._draws: dict[tuple[str, str, int], Replies] = defaultdict(dict)
        self._tasks_with_outputs = {output.task for output in outputs}
        outputs = [o for o in outputs if o.mode == mode or o.heads == INTACT]
        if self.keeps:
            outputs = [o.model_copy(update={"kl": 0}) if o.heads == INTACT else o for o in outputs]
        # The pooled parametric task and each task:kind have rows but store no outputs, so they
        # borrow those of the tasks that they were computed from.
        outputs += [o for o in pooled(outputs) if self.get(o.task, o.heads, o.k)]
        for output in outputs:
            for task in {output.task} | (
                {f"{output.task}:{output.kind}"} - self._tasks_with_outputs
            ):
                self._draws[task, output.heads, output.k].setdefault(output.id, []).append(output)

    @property
    def tasks(self) -> list[str]:
        """The tasks that this mode was run on, the pooled probes first."""
        tasks = unique(row.task for row in self.rows if row.mode == self.mode)
        tasks = [task for task in tasks if parse_task(task).base not in (NO_NEEDLE, UNANSWERABLE)]
        return sorted(tasks, key=lambda task: (task != PROBES, parse_task(task).base != PROBES))

    @property
    def main_tasks(self) -> list[str]:
        """The probes under each grader, or else one other task."""
        other = min(self.tasks, key=lambda task: (task == TEXT, parse_task(task).is_parametric))
        return self.named(PROBES) or [other]

    @property
    def other_tasks(self) -> list[str]:
        """The remaining tasks on which any heads were ablated."""
        return [task for task in self.tasks if task not in self.main_tasks and self.rankings(task)]

    @property
    def probe_kinds(self) -> list[str]:
        """The needle tasks other than the pooled probes."""
        return [t for t in self.tasks if parse_task(t).has_needles and t not in self.named(PROBES)]

    @property
    def downstream(self) -> list[str]:
        return [task for task in self.tasks if parse_task(task).is_downstream]

    def named(self, name: str) -> list[str]:
        """A task in all its variants, such as ``probes`` and ``probes+mine``."""
        return [task for task in self.tasks if parse_task(task).base == name]

    def is_part(self, task: str) -> bool:
        """Whether a task is one kind of another's questions, as babilong:qa2 is."""
        return task not in self._tasks_with_outputs and parent_task(task) in self.tasks

    def without_needle(self, task: str) -> AblationRow | Estimate | None:
        """The intact model's accuracy on the probes, or on one kind of them, with no needle."""
        name = parse_task(task)
        if name.base == PROBES:
            return self.intact(NO_NEEDLE + name.options)
        trials = self.outputs(f"{NO_NEEDLE}{name.options}:{name.probe_kind}", INTACT, 0).values()
        if name.probe_kind is None or not trials:
            return None
        right, groups = zip(*((draws[0].correct, draws[0].group) for draws in trials), strict=True)
        return Estimate.of(proportion_interval(right, groups, self.seed), len(right))

    def unanswerable(self, task: str) -> AblationRow | None:
        """How often the intact model still gives the needle's answer when asked something else."""
        name = parse_task(task)
        return self.intact(UNANSWERABLE + name.options) if name.base == PROBES else None

    def rankings(self, task: str) -> list[str]:
        """What was ablated on a task: the main detector first, the controls last."""
        names = unique(row.heads for row in self.rows if row.task == task and row.k)
        order = None, *CONTROLS
        main = CIRCUIT if self.keeps and CIRCUIT in names else main_of(names)
        return sorted(names, key=lambda n: (order.index(parse_ranking(n).control), n != main))

    def metrics(self, task: str) -> list[str]:
        measured = unique(row.metric for row in self.rows if row.task == task)
        return [metric for metric in measured if metric not in ("chance", CUT)]

    def ks(self, task: str, heads: str) -> list[int]:
        """Without 0, which is the intact model under any name."""
        return sorted({row.k for row in self.rows if (row.task, row.heads) == (task, heads)} - {0})

    def curve(self, task: str, heads: str, metric: str = "accuracy") -> list[AblationRow]:
        return list(self._curves.get((task, heads, metric), {}).values())

    def get(self, task: str, heads: str, k: int, metric: str = "accuracy") -> AblationRow | None:
        return self._curves.get((task, heads, metric), {}).get(k)

    def intact(self, task: str, metric: str = "accuracy") -> AblationRow | None:
        return self.get(task, INTACT, 0, metric)

    def chance(self, task: str) -> float | None:
        row = self.intact(task, "chance")
        return row.value if row else None

    def cut(self, row: AblationRow | None) -> float | None:
        """How many of a row's replies were truncated by a token limit, if that was recorded."""
        found = row and self.get(row.task, row.heads, row.k, CUT)
        return found.value if found else None

    def untagged(self, row: AblationRow) -> float:
        """How many of a row's replies lack the answer tag that they were asked for."""
        trials = self.outputs(row.task, row.heads, row.k).values()
        return sum(sum(map(is_untagged, draws)) / len(draws) for draws in trials)

    def outputs(self, task: str, heads: str, k: int) -> Replies:
        return self._draws.get((task, heads, k), {})

    def draws(self, task: str) -> Iterator[int]:
        """The number of draws of each random control. Sampling repeats the intact model too."""
        for (each, heads, k), trials in self._draws.items():
            if each == task and k and parse_ranking(heads).control in RANDOM_CONTROLS:
                trial, replies = next(iter(trials.items()))
                yield len(replies) // (len(self.outputs(task, INTACT, 0).get(trial, ())) or 1)

    def group_count(self, task: str) -> int:
        """How many independent groups the intact model answered; 0 without outputs."""
        return len({draws[0].group for draws in self.outputs(task, INTACT, 0).values()})

    def paired(self, task: str, sets: Sequence[TopK], metric: str) -> Paired | None:
        """A metric under several sets of heads, by trial. Random draws are averaged."""
        columns = [self.outputs(task, *each) for each in sets]
        shared = [trial for trial in columns[0] if all(trial in column for column in columns)]
        field = "correct" if metric == "accuracy" else metric
        if any(getattr(o, field) is None for c in columns for t in shared for o in c[t]):
            return None
        values = np.array(
            [[sum(getattr(o, field) for o in c[t]) / len(c[t]) for c in columns] for t in shared]
        )
        if not shared or not np.isfinite(values).all():
            return None
        groups = [columns[0][trial][0].group for trial in shared]
        return Paired(values, groups, self.seed, is_share=metric in ("accuracy", "rouge_l"))

    def difference(
        self, task: str, a: TopK, b: TopK, metric: str = "accuracy"
    ) -> Difference | None:
        paired = self.paired(task, [a, b], metric)
        return paired.contrast([1, -1]) if paired else None


def by_mode(
    rows: Sequence[AblationRow], outputs: Sequence[AblationOutput] = (), seed: int = 0
) -> list[ModeResults]:
    """The results of each mode, or those of the intact model where only it was measured."""
    modes = unique(row.mode for row in rows if row.heads != INTACT) or [INTACT]
    return [found for mode in modes if (found := ModeResults(mode, rows, outputs, seed)).tasks]


def paired_difference(
    rows: Sequence[AblationRow],
    outputs: Sequence[AblationOutput],
    a: TopK,
    b: TopK,
    metric: str | None,
    seed: int,
) -> Difference:
    """``a`` minus ``b`` on the trials that both answered. "none" and "no-head" take any k."""
    results, task = by_mode(rows, outputs, seed)[0], rows[0].task
    a, b = ((name, 0 if name in (INTACT, NO_HEAD) else k) for name, k in (a, b))
    measured = results.metrics(task)
    metric = metric or measured[0]
    if metric not in measured and (metric not in GRADED or "loss" in measured):
        raise InputError(f"{task} has no {metric!r}. Measured: {', '.join(measured)}.")
    if (found := results.difference(task, a, b, metric)) is None:
        ablated = ", ".join(dict.fromkeys(f"{row.heads} at {row.k}" for row in rows))
        raise InputError(
            f"No trial of {task!r} has a finite {metric} under both {a} and {b}. "
            f"Ablated: {ablated}."
        )
    return found


def whole_tasks(modes: Sequence[ModeResults]) -> list[tuple[ModeResults, str]]:
    """Each mode with each of its tasks, leaving out the breakdowns by kind of question."""
    return [(mode, task) for mode in modes for task in mode.tasks if not mode.is_part(task)]


@dataclass(frozen=True)
class RunReport:
    """One run of a report, with a label that tells it from the others. Files are read once."""

    label: str
    run: Run

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return {name: self.run.scores(name) for name in rankers(self.run.detection.detectors)}

    @property
    def top_k(self) -> int:
        """How many heads count as the top ones where rankings are compared."""
        return max(1, min(20, len(self.run.manifest.model.shape.heads) // 10))

    @cached_property
    def trials(self) -> list[TrialRecord]:
        return self.run.trials()

    @cached_property
    def senders(self) -> list[Sender]:
        return self.run.latest_senders()

    @property
    def modes(self) -> list[ModeResults]:
        """The tests of necessity. The paper's claims and figures rest on these alone."""
        return [results for results in self.all_modes if not results.keeps]

    @property
    def kept(self) -> ModeResults | None:
        """The test of sufficiency."""
        return next((results for results in self.all_modes if results.keeps), None)

    @cached_property
    def all_modes(self) -> list[ModeResults]:
        """The fullest sweep comes first, and of equal ones the paper's mode."""
        run, seed = self.run, self.run.manifest.seed
        rows, outputs = run.ablation(), run.ablation_outputs()
        # Older runs lack the dissociation score by accuracy, and a custom grader's pooled rows.
        stored = {(row.task, row.metric) for row in rows}
        if any((output.task, BY_ACCURACY) not in stored for output in pooled(outputs)):
            derived = parametric_rows(outputs, seed)
            rows = rows + [row for row in derived if (row.task, row.metric) not in stored]
        return sorted(
            by_mode(rows, outputs, seed),
            key=lambda r: (-len({(x.task, x.heads, x.k) for x in r.rows}), r.mode != "query-mean"),
        )

    def best(self, detector: str, k: int) -> list[str]:
        """The names of the top ``k`` heads, leaving out any that score 0."""
        rows = self.scores[detector].to_table()[:k]
        return [f"{row['layer']}-{row['head']}" for row in rows if row["score"]]

    def describe(self, name: str) -> str:
        """A detector or a control, explained in a sentence. Empty for a file of heads."""
        method, other_set, follows = parse_ranking(name)
        known = {name: detector.description for name, detector in DETECTORS.items()}
        known |= self.run.detection.descriptions
        followed = follows or self.run.manifest.controls_follow or self.run.detection.main_detector
        known |= {
            "random": "A control: heads drawn at random.",
            "layer-random": f"A control: random heads from the layers of the top {followed} heads.",
            "bottom": f"A control: the heads with the lowest {followed} scores.",
        }
        return f"{known.get(method, '')} {f'Scored on {other_set}.' if other_set else ''}".strip()


def load_reports(runs: Sequence[Run]) -> list[RunReport]:
    if not runs:
        raise InputError("A report needs at least one run.")
    return [
        RunReport(printable(label), run) for label, run in zip(_labels(runs), runs, strict=True)
    ]


def _labels(runs: Sequence[Run]) -> list[str]:
    """The models' names, with whatever it takes to tell checkpoints and repeats apart."""
    models = [run.manifest.model for run in runs]
    names = _distinct_ends([PurePath(model.name) for model in models])
    if len(set(names)) == len(runs):
        return names
    for details in (
        [(model.revision or "")[:16] for model in models],
        _distinct_ends([run.path.resolve() for run in runs]),
    ):
        labels = [f"{n} ({d})" if d else n for n, d in zip(names, details, strict=True)]
        if len(set(labels)) == len(runs):
            return labels
    return [f"{name} (run {number})" for number, name in enumerate(names, 1)]


def _distinct_ends(paths: Sequence[PurePath]) -> list[str]:
    """The fewest last parts that tell different paths apart, as in base/run and tuned/run."""
    depth = next(n for n in count(1) if len({p.parts[-n:] for p in paths}) == len(set(paths)))
    return [PurePath(*path.parts[-depth:]).as_posix() for path in paths]
