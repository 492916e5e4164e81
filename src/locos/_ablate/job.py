"""The ablate job, for ``locos ablate`` and ``locos.evaluate``: answer tasks with heads ablated."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from locos._ablate.dry_run import price_stage
from locos._ablate.head_sets import HeadPlan
from locos._ablate.serving import command_words, serve_replies
from locos._ablate.stage import AblationStage, history
from locos._ablate.workloads import Grader, TaskSet, recall_beside
from locos._data.files import Rows
from locos._detect.job import restore_detection
from locos._detect.ranking import run_pilot
from locos._detectors import is_joint
from locos._errors import InputError, warn
from locos._export.reading import read_heads
from locos._heads import Head, HeadLike, Shape, query_heads
from locos._names import (
    CONTROLS,
    INTACT,
    LITERAL,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    RESERVED,
    Mode,
    parse_task,
)
from locos._options import BUILTIN, AblateSettings, DetectSettings, as_list, takes_options
from locos._presets import preset_named
from locos._run import migrate
from locos._run.folder import Run
from locos._run.own_code import code_hash, imported
from locos._run.records import Detection
from locos._run.scores import Scores
from locos._run.sources import ProbeSource, read_source
from locos._run.workspace import Plan, Planner, Workspace, in_memory

Ranking = Scores | Iterable[HeadLike]
# The task, heads, k and mode of some rows of ablation.csv.
Measured = list[tuple[str, str, int, str]]


def run_ablation(
    space: Workspace,
    settings: AblateSettings,
    head_lists: Mapping[str, list[Head]] | None = None,
    task_rows: Mapping[str, Rows] | None = None,
) -> Measured | Plan:
    """Add to the run's ablation results.

    ``head_lists`` and ``task_rows`` stand in for files that ``heads`` and ``tasks`` name.
    """
    run, server = space.run, None if settings.serve is None else command_words(settings.serve)
    if server and settings.scope == "decode":
        raise InputError(
            "--serve exports edited weights, which affect every token, so it cannot be used with "
            "--scope decode. Use --scope all."
        )
    if server and space.ranks.size > 1:
        raise InputError("--serve runs without torchrun. Let the server use the GPUs.")
    names = _plan(run, settings, head_lists).names
    asked = [settings, *recall_beside([settings], names if settings.side_checks else ())]
    sweeps = sweeps_of(space, asked, run.settings, settings.model_fields_set, task_rows)
    # A stage reads the run as the one before it has left it.
    stages = (ablation_stage(space, sweep, head_lists) for sweep in sweeps)
    if space.read_only:
        planner = Planner(space, thinks=run.settings.thinking)
        for stage in stages:
            price_stage(planner, stage)
        return planner.plan()
    restore_detection(space)
    serving = partial(serve_replies, server, space) if server else None
    measured = [point for stage in stages for point in stage.run(serving)]
    space.save_results()
    pooled = (point for point in measured if parse_task(point[0]).base in PARAMETRIC_TASKS)
    return measured + [(PARAMETRIC + parse_task(point[0]).options, *point[1:]) for point in pooled]


def sweeps_of(
    space: Workspace,
    asked: Sequence[AblateSettings],
    detection: DetectSettings,
    typed: Collection[str],
    task_rows: Mapping[str, Rows] | None = None,
) -> list[TaskSet]:
    """Read the tasks, and warn of those ``typed`` options that apply to none of them."""
    shared = detection, history(space), _grader(asked[0].grade, space.found)
    sweeps = [TaskSet(each, *shared, task_rows, keep_overlap=each.keep_overlap) for each in asked]
    free = [sweep.settings for sweep in sweeps if sweep.takes_sampling]
    applies = {"temperature": bool(free), "thinking": bool(free) or detection.thinking}
    applies |= dict.fromkeys(("top_p", "top_k", "seeds"), any(s.temperature for s in free))
    for name in (name for name in applies if name in typed and not applies[name]):
        if getattr(asked[0], name):
            warn(
                f"--{name.replace('_', '-')} changes nothing here. The probes are answered as in "
                "detection, and only musique, babilong and task files are sampled."
            )
    return sweeps


def ablation_stage(
    space: Workspace, sweep: TaskSet, head_lists: Mapping[str, list[Head]] | None = None
) -> AblationStage:
    return AblationStage(space, sweep, _plan(space.run, sweep.settings, head_lists))


def _plan(run: Run, settings: AblateSettings, lists: Mapping[str, list[Head]] | None) -> HeadPlan:
    return head_plan(settings, run.manifest.model.shape, run.detection.detectors, lists)


def _grader(given: str | Callable[..., object] | None, run: Run | None) -> Grader | None:
    """One that is given by name adds that to its tasks' names, so that a run can hold several."""
    if not isinstance(given, str):
        return Grader(given) if given else None
    if not callable(grade := imported(given)):
        raise InputError(f"--grade {given} is not a function of a reply and a row.")
    owners = {"+thinking": "", "+overlap": "", **(migrate.graders(run.manifest) if run else {})}
    suffix = "+" + given.partition(":")[2]
    if owners.get(suffix, given) != given:
        suffix = "+" + given.replace(":", "-")
    return Grader(grade, suffix, code_hash(given, grade), given)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How a task fares with each ranking's top k heads ablated, and with the controls'.

    ``overlap`` is how many of its trials chose the heads; None unless a ranking has its trials.
    """

    _run: Run
    overlap: int | None = None

    def to_table(self) -> list[dict[str, Any]]:
        """The rows of ablation.csv; ``pandas.DataFrame`` takes them as they are."""
        return [row.model_dump() for row in self._run.ablation()]

    @property
    def replies(self) -> list[dict[str, Any]]:
        """Every reply with its marks, as in ablation_outputs.jsonl."""
        return [output.model_dump() for output in self._run.ablation_outputs()]

    def difference(self, a: str, b: str, k: int, metric: str | None = None) -> dict[str, float]:
        """``a`` minus ``b`` at ``k``, trial by trial. The intact model is called "none".

        The metric is by default accuracy, or the loss on a text.
        It has ``value``, ``ci_low``, ``ci_high``, ``p`` and ``n``.
        """
        from locos._report.results import paired_difference

        first, second = ((name, 0 if name == INTACT else k) for name in (a, b))
        rows, outputs = self._run.ablation(), self._run.ablation_outputs()
        seed = self._run.manifest.seed
        return paired_difference(rows, outputs, first, second, metric, seed)._asdict()

    def plot(self, metric: str | None = None) -> Any:
        """The curves, as a matplotlib figure."""
        from locos._report.figures import curves_figure

        return curves_figure(self._run.ablation(), metric)

    def __repr__(self) -> str:
        rows, notes = self._run.ablation(), self._run.manifest.ablation_warnings
        first = rows[0]
        own = (row for row in rows if (row.task, row.metric) == (first.task, first.metric))
        lines = (
            f"  {row.heads:<16} k={row.k:<4} {row.value:.3f} [{row.ci_low:.3f}, {row.ci_high:.3f}]"
            for row in own
        )
        return "\n".join([f"{first.metric} on {first.task}, {first.n} trials", *lines, *notes])

    def _repr_html_(self) -> str:
        from locos._report.page import curves_html

        run = self._run
        notes = "".join(f"<p>{escape(note)}</p>" for note in run.manifest.ablation_warnings)
        return curves_html(run.ablation(), run.ablation_outputs(), run.manifest.seed) + notes


@takes_options(
    AblateSettings.options(without="tasks,keep_overlap,temperature,top_p,top_k,seeds,serve")
)
def evaluate(
    model: Any,
    tokenizer: Any,
    heads: Mapping[str, Ranking] | Ranking,
    task: str | os.PathLike[str] | Rows | None = None,
    k: int | Sequence[int] | None = None,
    mode: Mode = "query-mean",
    grade: Callable[[str, Mapping[str, Any]], object] | None = None,
    *,
    controls: str | Sequence[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Ablate the top ``k`` heads of each ranking, beside controls, and answer a task.

    A ranking is a ``Scores`` or a list of heads, best first. ``task`` is what ``--tasks`` takes,
    or rows; by default the held-out built-in probes, made as for the first ``Scores`` that was
    found on them. ``grade(reply, row)`` says whether a reply is right. The controls follow the
    first ranking.
    """
    named = heads if isinstance(heads, Mapping) else {getattr(heads, "detector", "heads"): heads}
    scores = {name: each for name, each in named.items() if isinstance(each, Scores)}
    lists = {
        name: query_heads(each) for name, each in named.items() if not isinstance(each, Scores)
    }
    is_named = task is None or isinstance(task, str | os.PathLike)
    name = os.fspath(task or PROBES) if is_named else "rows"  # type: ignore[arg-type]
    options |= {"heads": (*named, *_controls(named, controls)), "tasks": (name,)}
    # The result is one task's curves, on all of its rows.
    options |= {"drop_overlap": False, "side_checks": False}
    settings = AblateSettings.of(k=k, mode=mode, grade=grade, **options)
    on_probes = name in (PROBES, LITERAL)
    source, is_piloted = _probes_of(scores.values(), settings)

    with in_memory(model, tokenizer, progress) as space:
        _require_fit(scores, lists, space.load_engine().structure.shape)
        encoder = space.encoder(thinks=source.settings.thinking)
        if on_probes or settings.template.needs_means:
            source = source.fitted(encoder)
        space.begin_run(source)
        if on_probes and not is_piloted:
            source = source.after(run_pilot(space.load_runner(), source, encoder))
        space.source, run = source, space.run
        _save_rankings(run, scores)
        rows: Any = None if is_named else {name: task}
        run_ablation(space, settings, lists, rows)

    if on_probes and any(is_joint(each.detector) for each in scores.values()):
        warn(
            "Joint heads are fitted to the ablation. To see that they leave the rest of the model "
            'whole, also evaluate them with task="cities" or task="arithmetic".'
        )
    for note in run.manifest.ablation_warnings:
        warn(note)
    overlap, *_ = run.manifest.overlap.values()
    return Evaluation(run, overlap.tested if run.trials() else None)


def _probes_of(scores: Iterable[Scores], settings: AblateSettings) -> tuple[ProbeSource, bool]:
    """Built-in probes, and whether they are those of a run that one of the scores came from."""
    given = settings.model_dump(include={"lengths", "seed", "thinking"}, exclude_defaults=True)
    typed = preset_named(None).detection(given)
    runs = (each._origin for each in scores if each._origin)
    if (run := next((run for run in runs if run.settings.probes == BUILTIN), None)) is None:
        return read_source(typed), False
    changes = {name: getattr(typed, name) for name in typed.model_fields_set}
    source = read_source(run.settings.model_copy(update=changes)).after(run.pilot)
    if settings.lengths:
        source = source.changed(ablation_lengths=(), ablation_needles=None)
    return source, True


def _save_rankings(run: Run, scores: Mapping[str, Scores]) -> None:
    """Make them the run's detection, under the names that the user gave them."""
    run.manifest.detection = Detection(detectors=[*scores], trials=0, passed=0, forced=False)
    run.save_trials(trial for each in scores.values() for trial in each._trials())
    for name, each in scores.items():
        run.save_scores(replace(each, detector=name), np.empty(0))


def _controls(named: Mapping[str, Ranking], asked: str | Sequence[str] | None) -> Sequence[str]:
    if not named or (set(named) & set(RESERVED)):
        raise InputError(f"Give at least one ranking, and call none of them {', '.join(RESERVED)}.")
    # A list of heads need not reach down to the worst.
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
        for head in heads:
            shape.require(head)


def head_plan(
    settings: AblateSettings,
    shape: Shape,
    detectors: Sequence[str],
    lists: Mapping[str, list[Head]] | None = None,
) -> HeadPlan:
    """What --heads asks for, given these detectors. Without ``lists``, other names are files."""
    if lists is None:
        others = (name for name in settings.heads or () if name not in (*detectors, *RESERVED))
        lists = {name: read_heads(name, shape) for name in others if Path(name).exists()}
    return HeadPlan.of(settings, shape, detectors, lists)
