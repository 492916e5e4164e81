"""``locos.evaluate``: the ablate job from Python, and the result that it returns."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np

from locos._ablate.job import run_ablation
from locos._data.files import Rows
from locos._detect.paths import Paths
from locos._detect.ranking import run_pilot
from locos._detectors import DETECTORS
from locos._errors import InputError, warn
from locos._heads import Head, HeadLike, Shape, query_heads
from locos._model.intervening import COMPRESSED
from locos._model.structure import unwrap
from locos._names import (
    CONTROLS,
    INTACT,
    LITERAL,
    PROBES,
    RESERVED,
    TestMode,
)
from locos._options import BUILTIN, AblateSettings, as_list, takes_options
from locos._presets import preset_named
from locos._report.terminal import update_report
from locos._run.folder import GIVEN, Run
from locos._run.provenance import require_same
from locos._run.records import AblationRow, Detection, Estimate
from locos._run.scores import Scores
from locos._run.sources import ProbeSource, read_source
from locos._run.workspace import Workspace, in_memory
from locos._stats import best_first_at_random

Ranking = Scores | Iterable[HeadLike]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A task's results with each ranking's top k heads ablated, and with the controls'.

    The task that was asked for comes first. The built-in probes are followed by their checks.
    ``overlap`` is how many of the task's trials were also used to find the heads, if that is known.
    """

    _run: Run
    overlap: int | None = None

    def to_table(self) -> list[dict[str, Any]]:
        """The rows of ablation.csv; ``pandas.DataFrame`` takes them as they are."""
        return [row.model_dump() for row in self._run.ablation()]

    @property
    def replies(self) -> list[dict[str, Any]]:
        """Every reply with its grades, as in ablation_outputs.jsonl."""
        return [output.model_dump() for output in self._run.ablation_outputs()]

    @property
    def paths(self) -> Paths | None:
        """Those of the first ranking's top heads, if they were measured: under keep-only, say."""
        senders = self._run.latest_senders()
        rows = [row for row in self._run.paths() if row.heads == senders[0].heads]
        return Paths(senders, rows) if senders else None

    def difference(self, a: str, b: str, k: int, metric: str | None = None) -> dict[str, float]:
        """``a`` minus ``b`` at ``k``, trial by trial. The intact model is called "none".

        The metric is by default accuracy, or the loss on a text.
        The result has ``value``, ``ci_low``, ``ci_high``, ``p`` and ``n``.
        """
        from locos._report.results import paired_difference

        rows, outputs = self._run.ablation(), self._run.ablation_outputs()
        seed = self._run.manifest.seed
        return paired_difference(rows, outputs, (a, k), (b, k), metric, seed)._asdict()

    def plot(self, metric: str | None = None) -> Any:
        """The curves, as a matplotlib figure."""
        from locos._report.figures import curves_figure

        return curves_figure(self._run.ablation(), metric)

    def __repr__(self) -> str:
        rows, lines = self._run.ablation(), []
        for task in dict.fromkeys(output.task for output in self._run.ablation_outputs()):
            first = next(row for row in rows if row.task == task)
            lines.append(f"{first.metric} on {task}, {first.n} trials")
            lines += (
                f"  {row.heads:<16} k={row.k:<4} {_with_interval(row)}"
                for row in rows
                if (row.task, row.metric) == (task, first.metric)
            )
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        from locos._report.page import curves_html

        run, notes = self._run, "".join(f"<p>{escape(note)}</p>" for note in self._notes())
        return curves_html(run.ablation(), run.ablation_outputs(), run.manifest.seed) + notes

    def _notes(self) -> Iterator[str]:
        if test := self._run.manifest.relay:
            yield (
                f"Mediation: the top LOCOS heads give the needle {test.intact.value:.3f} of their "
                f"attention; {test.ablated.value:.3f} with the top {test.k} of {test.heads} "
                f"ablated; and {test.matched.value:.3f} with random heads of the same layers "
                f"ablated. The last two differ by {_with_interval(test.difference)}."
            )
        yield from self._run.manifest.ablation_warnings


def _with_interval(estimate: AblationRow | Estimate) -> str:
    return f"{estimate.value:.3f} [{estimate.ci_low:.3f}, {estimate.ci_high:.3f}]"


@takes_options(
    AblateSettings.options(without="tasks,keep_overlap,temperature,top_p,top_k,seeds,serve")
)
def evaluate(
    model: Any,
    tokenizer: Any,
    heads: Mapping[str, Ranking] | Ranking | None = None,
    task: str | os.PathLike[str] | Rows | None = None,
    k: int | Sequence[int] | None = None,
    mode: TestMode = "query-mean",
    grade: Callable[[str, Mapping[str, Any]], object] | None = None,
    *,
    controls: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Answer a task with the top ``k`` heads of each ranking ablated, and with control heads.

    A ranking is a ``Scores`` or a list of heads, best first. The controls follow the first ranking.
    ``task`` is what ``--tasks`` takes, or rows. By default it is the held-out built-in probes, made
    like those of the first ``Scores`` that was found on them. As in the command, the intact model
    also answers those with literal needles and with none, and joint heads get their further checks.
    ``grade(reply, row)`` says whether a reply is right. Without ``heads`` nothing is ablated, which
    measures the model as it is: within ``locos.compressed``, say. ``out`` is a run folder to
    create, or to add to as ``locos ablate`` does: its held-out probes are then the default task.
    """
    if heads is None and (k or controls):
        raise InputError("k and controls need heads to ablate.")
    one = {} if heads is None else {getattr(heads, "detector", "heads"): heads}
    named: Mapping[str, Any] = heads if isinstance(heads, Mapping) else one
    scores = {name: each for name, each in named.items() if isinstance(each, Scores)}
    lists = {
        name: query_heads(each) for name, each in named.items() if not isinstance(each, Scores)
    }
    task_rows: dict[str, Rows] = {}
    if task is None or isinstance(task, str | os.PathLike):
        task_name = os.fspath(task or PROBES)
    else:
        task_name, task_rows = "rows", {"rows": task}
    # Rows that were used to find the heads are counted in ``overlap``, and not dropped.
    options |= {"drop_overlap": False, "default_heads": (INTACT,)}
    options["heads"] = None if heads is None else (*named, *_controls(named, controls))
    settings = AblateSettings.of(tasks=(task_name,), k=k, mode=mode, grade=grade, **options)
    on_probes = task_name in (PROBES, LITERAL)

    with in_memory(model, tokenizer, progress, out, "locos.evaluate") as space:
        _require_fit(scores, lists, space.load_engine().structure.shape)
        # If the call that began a run never finished, nothing binds this one.
        if space.found and (space.run.manifest.commands or not space.run.is_only_evaluated):
            _require_same_probes(space.run, settings, on_probes)
        else:
            _begin_run(space, scores.values(), settings, on_probes)
        space.load_engine().compression = COMPRESSED.get(unwrap(model))
        lists = _add_rankings(run := space.run, scores, lists)
        found_by = {name: each.detector for name, each in scores.items()}
        points: Any = run_ablation(space, settings, lists, task_rows, found_by)
        overlap = run.manifest.overlap[points[0][0]].tested if run.ranking_trials() else None
        if space.folder:
            update_report(run)
            run = _only(run, points, next(iter(named), INTACT))

    for note in run.manifest.ablation_warnings:
        warn(note)
    return Evaluation(run, overlap)


def _begin_run(
    space: Workspace, scores: Iterable[Scores], settings: AblateSettings, on_probes: bool
) -> None:
    source, is_piloted = _builtin_probes(scores, settings)
    encoder = space.encoder(thinks=source.settings.thinking)
    if on_probes or settings.template.needs_means:
        source = source.fitted(encoder)
    space.begin_run(source)
    space.tables.clear()
    space.run.manifest.detection = Detection(detectors=[], trials=0, passed=0, forced=False)
    space.save_manifest()
    if on_probes and not is_piloted:
        source = source.after(run_pilot(space.load_runner(), source, encoder))
    space.source, space.run.manifest.pilot = source, list(source.pilot)


def _require_same_probes(run: Run, settings: AblateSettings, on_probes: bool) -> None:
    if run.manifest.detection is None:
        run.require_scores()
    own = run.settings
    stored = {"lengths": [*own.first_held_out_lengths], "seed": own.seed, "thinking": own.thinking}
    names = {"lengths", "seed", *["thinking"] * on_probes}
    asked = settings.model_dump(mode="json", include=names, exclude_defaults=True)
    require_same(run, stored, asked)


def _only(run: Run, points: Sequence[tuple[str, str, int, str]], ranking: str) -> Run:
    """A copy in memory of these points, in their order, and of one ranking's paths."""
    order = {point: index for index, point in enumerate(points)}

    def place(row: Any) -> int:
        # The rows of one kind of question follow their task's.
        tasks = row.task, row.task.rpartition(":")[0] * (row.task not in run.manifest.overlap)
        return max(order.get((task, row.heads, row.k, row.mode), -1) for task in tasks)

    def chosen(table: Sequence[Any]) -> list[Any]:
        return sorted((each for each in table if place(each) >= 0), key=place)

    part = Run(None, run.manifest.model_copy(deep=True))
    part.save_ablation(chosen(run.ablation()), chosen(run.ablation_outputs()))
    if senders := [each for each in run.senders() if each.heads == ranking]:
        part.save_paths(senders, [each for each in run.paths() if each.heads == ranking])
    return part


def _builtin_probes(scores: Iterable[Scores], settings: AblateSettings) -> tuple[ProbeSource, bool]:
    """The built-in probes, and whether they come from a detection, whose pilot is then reused."""
    options = settings.model_dump(include={"lengths", "seed", "thinking"}, exclude_defaults=True)
    given = preset_named(None).detection(options)
    origins = (each._origin for each in scores if each._origin)
    origin = next((each for each in origins if each.settings.probes == BUILTIN), None)
    if origin is None:
        return read_source(given), False
    changes = {name: getattr(given, name) for name in given.model_fields_set}
    source = read_source(origin.settings.model_copy(update=changes)).after(origin.pilot)
    if settings.lengths:
        source = source.changed(ablation_lengths=(), added_lengths=(), ablation_needles=None)
    return source, True


def _add_rankings(
    run: Run, scores: Mapping[str, Scores], lists: Mapping[str, list[Head]]
) -> dict[str, list[Head]]:
    """Store the scores under the user's names for them. Returns the rankings that are only lists.

    A run with a detection holds no scores but its own, so it takes others as lists of heads.
    """
    held, lists = run.detection.detectors, dict(lists)
    for name in (*scores, *lists):
        is_held = name in held and name in scores
        if is_held and np.array_equal(run.scores(name).values, scores[name].values, equal_nan=True):
            continue
        if name in held or (name in DETECTORS and not run.is_only_evaluated):
            raise InputError(f"In {run.path}, {name} is the run's own ranking. Rename yours.")
    for name, each in ((name, each) for name, each in scores.items() if name not in held):
        is_file_name = re.fullmatch(r"[\w-]+", name) and name not in run.manifest.ablation_files
        if run.is_only_evaluated and (is_file_name or not run.folder):
            known = {trial.prompt: trial for trial in (*run.ranking_trials(), *each._trials())}
            run.save_trials(known.values(), GIVEN)
            run.save_scores(replace(each, detector=name), np.empty((0, len(each.values))))
            held.append(name)
        else:
            lists[name] = [each.heads[index] for index in best_first_at_random(each.values, name)]
    return lists


def _controls(named: Mapping[str, Ranking], asked: str | Sequence[str] | None) -> Sequence[str]:
    if not named or (set(named) & set(RESERVED)):
        raise InputError(f"Give at least one ranking, and call none of them {', '.join(RESERVED)}.")
    # A plain list need not rank every head, so it has no bottom.
    has_bottom = isinstance(next(iter(named.values())), Scores)
    usable = [name for name in CONTROLS if has_bottom or name != "bottom"]
    if unknown := set(as_list(asked) or ()) - set(usable):
        raise InputError(f"No control {min(unknown)!r} here; choose among {', '.join(usable)}.")
    return usable if asked is None else as_list(asked)


def _require_fit(
    scores: Mapping[str, Scores], lists: Mapping[str, list[Head]], shape: Shape
) -> None:
    for name, each in scores.items():
        if each._shape != shape:
            raise InputError(f"{name} is for a model of {each._shape}, but this one has {shape}.")
    for name, heads in lists.items():
        if not heads or len(set(heads)) < len(heads):
            raise InputError(f"The ranking {name} is empty, or names a head twice.")
        shape.require(*heads)
