"""The ablate job: answer tasks with heads ablated, for ``locos ablate`` and ``locos.evaluate``.

Both call `run_ablation`; the second half of this file is the Python interface. The steps are:

1. --tasks become workloads (workloads.py), and --heads and --k sets of heads (head_sets.py).
2. `AblationStage` (stage.py) makes a `Measurement` of each workload. That gives the runner a job,
   with a key for each trial and set of heads. --dry-run only estimates its cost.
3. For each batch, the `Engine` prefills and decodes under a `Replace` edit. With --scope question
   or keep-only, it prefills intact, and decodes under several edits at once (question_sweep.py).
4. The replies are graded, and the means for each task, ranking and k go into the journal, from
   which every result file is written.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any
from uuid import uuid4

import numpy as np

from locos._ablate.head_sets import HeadPlan
from locos._ablate.mediation import MediationTest
from locos._ablate.server import command_words
from locos._ablate.serving import serve_replies
from locos._ablate.stage import AblationStage
from locos._ablate.workloads import Grader, History, TaskSet, Workload
from locos._data.files import Rows
from locos._detect.job import restore_detection
from locos._detect.paths import PATH_TRIALS, Paths
from locos._detect.ranking import run_pilot
from locos._detectors import DETECTORS, is_joint
from locos._errors import InputError, warn
from locos._heads import Head, HeadLike, Shape, query_heads
from locos._model.intervening import COMPRESSED
from locos._model.structure import unwrap
from locos._names import (
    CONTROLS,
    INTACT,
    KEEP_ONLY,
    LITERAL,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    RESERVED,
    UNANSWERABLE,
    TestMode,
    parse_task,
)
from locos._options import BUILTIN, AblateSettings, DetectSettings, as_list, takes_options
from locos._presets import preset_named
from locos._report.terminal import update_report
from locos._run import migrate
from locos._run.dry_run import Plan, Planner
from locos._run.folder import GIVEN, Run
from locos._run.own_code import code_hash, imported
from locos._run.provenance import require_same
from locos._run.records import AblationRow, Detection, Estimate
from locos._run.runner import means_key
from locos._run.scores import Scores
from locos._run.sources import ProbeSource, read_source
from locos._run.workspace import Workspace, in_memory
from locos._stats import best_first_at_random
from locos._text.encoding import Trial
from locos._text.probe import Probe

Ranking = Scores | Iterable[HeadLike]


def run_ablation(
    space: Workspace,
    settings: AblateSettings,
    head_lists: Mapping[str, list[Head]] | None = None,
    task_rows: Mapping[str, Rows] | None = None,
    found_by: Mapping[str, str] | None = None,
) -> list[tuple[str, str, int, str]] | Plan:
    """Add to the run's results. Returns the task, heads, k and mode of each point asked for.

    The last three are for Python. ``head_lists`` and ``task_rows`` stand in for the files that
    --heads and --tasks name, and ``found_by`` gives the detector of each ranking the user named.
    """
    run, server = space.run, None if settings.serve is None else command_words(settings.serve)
    if server and settings.scope != "all":
        raise InputError(
            "--serve exports edited weights, which affect every token, so it cannot be used with "
            f"--scope {settings.scope}. Use --scope all."
        )
    if server and space.ranks.size > 1:
        raise InputError("--serve runs without torchrun. Let the server use the GPUs.")
    plan = HeadPlan.of(settings, run.manifest.model.shape, run.detection.detectors, head_lists)
    joint = plan.rankings_by(is_joint, found_by or {})
    requests = [settings, *parametric_check([settings], joint)]
    task_sets = read_tasks(space, requests, run.settings, settings.model_fields_set, task_rows)
    # Made one at a time, because each stage builds on the results of the one before.
    stages = (AblationStage(space, tasks, head_lists, found_by) for tasks in task_sets)

    if space.read_only:
        planner = Planner(space, thinks=run.settings.thinking)
        for stage in stages:
            _price_stage(planner, stage)
        return planner.plan()

    restore_detection(space)
    points = []
    for stage in stages:
        if server:
            serve_replies(server, space, stage.measurements)
        points += stage.run()
    space.save_results()
    # The tables also have rows that pool the parametric tasks.
    parametric = (point for point in points if parse_task(point[0]).base in PARAMETRIC_TASKS)
    return points + [(PARAMETRIC + parse_task(p[0]).options, *p[1:]) for p in parametric]


def parametric_check(
    requests: Sequence[AblateSettings], joint: Sequence[str]
) -> list[AblateSettings]:
    """One more request, if joint rankings are tested on the probes and on no parametric task.

    Joint heads are chosen for the harm that ablating them does, so they might just break the model.
    Then it would also fail on questions that need no context.
    """
    tasks = {task.partition("=")[0] for settings in requests for task in settings.tasks}
    is_tested = joint and PROBES in requests[0].tasks and not requests[0].template.blinds
    if not is_tested or tasks & set(PARAMETRIC_TASKS):
        return []
    changes = {
        # The two that need no download.
        "tasks": ("cities", "arithmetic"),
        "trials": None,
        "default_trials": 60,
        "max_new_tokens": None,
        # Unlike ``heads``, this skips a ranking that a study turns out not to produce.
        "heads": None,
        "default_heads": tuple(joint),
    }
    return [requests[0].model_copy(update=changes)]


def read_tasks(
    space: Workspace,
    requests: Sequence[AblateSettings],
    detection: DetectSettings,
    given_options: Collection[str],
    task_rows: Mapping[str, Rows] | None = None,
) -> list[TaskSet]:
    """Read each request's tasks, and warn of any sampling option that applies to none of them."""
    history, grader = History.of(space), _grader(requests[0].grade, space.found)
    task_sets = [TaskSet(each, detection, history, grader, task_rows) for each in requests]
    can_sample = [tasks.settings for tasks in task_sets if tasks.takes_sampling]
    samples = any(settings.temperature for settings in can_sample)
    applies = {"temperature": bool(can_sample), "thinking": bool(can_sample) or detection.thinking}
    applies |= dict.fromkeys(("top_p", "top_k", "seeds"), samples)
    if requests[0].paths and PROBES not in (task for each in requests for task in each.tasks):
        raise InputError("--paths are measured on the held-out probes. Add probes to --tasks.")
    for name, has_effect in applies.items():
        if name in given_options and getattr(requests[0], name) and not has_effect:
            only = "with --temperature" if can_sample else "to musique, babilong and task files"
            warn(f"--{name.replace('_', '-')} changes nothing here. It applies only {only}.")
    return task_sets


def _grader(given: str | Callable[..., object] | None, run: Run | None) -> Grader | None:
    """A grader given as module:name adds +name to its tasks' names, so a run can hold several."""
    if not isinstance(given, str):
        if not (given and run and run.folder):
            return Grader(given) if given else None
        # A function may read anything in the user's session, so its grades are never reused.
        grade, version = given, uuid4().hex
        given = "__main__:" + re.sub(r"\W", "", getattr(grade, "__name__", "grade"))
    elif callable(grade := imported(given)):
        version = code_hash(given, grade)
    else:
        raise InputError(f"--grade {given} is not a function of a reply and a row.")
    taken = {"+thinking": "", "+overlap": "", **(migrate.graders(run.manifest) if run else {})}
    suffix = "+" + given.partition(":")[2]
    if taken.get(suffix, given) != given:
        suffix = "+" + given.replace(":", "-")
    return Grader(grade, suffix, version, given)


def _price_stage(planner: Planner, stage: AblationStage) -> None:
    """Add the replies that the journal lacks to a dry run's estimate."""
    journal, layers = planner.space.journal, planner.space.run.manifest.model.shape.layers
    for each in stage.measurements:
        # By whether the ablation starts at the question, and whether it blinds.
        layer_shares, unanswered = defaultdict[tuple[bool, bool], list[float]](list), set[int]()
        for job, _, _ in each.jobs():
            if not (missing := job.missing(journal)):
                continue
            ablation = job.mean_ablation(missing)
            if ablation and journal.get_arrays(key := means_key(job.calibration, ablation)) is None:
                planner.add("calibration", job.calibration, reply=1)
                # So that these means are counted once. A dry run's journal writes nothing to disk.
                journal.put_arrays(key, {})
            # A job's first prefill runs every layer. Each further one starts at its lowest head.
            ablated = (dict(job.conditions)[condition].heads for condition in missing)
            lowest = sorted(min((head.layer for head in heads), default=0) for heads in ablated)
            shares = [1.0, *(1 - layer / layers for layer in lowest[1:])]
            layer_shares[bool(job.question_starts), bool(job.evidence_keys)] += shares
            unanswered.update(*missing.values())
        if unanswered:
            trials = [each.trials[i] for i in sorted(unanswered)]
            for (late, blinds), shares in layer_shares.items():
                price_workload(
                    planner, each.workload, trials, shares, from_question=late, blinds=blinds
                )
            if parse_task(each.workload.name).base == PROBES:
                price_paths(planner, each.trials, stage.senders, stage.mediation)


def price_paths(
    planner: Planner,
    prompts: Sequence[Probe | Trial],
    senders: HeadPlan | None,
    mediation: MediationTest | None = None,
) -> None:
    if senders:
        planner.add("paths, at most", prompts[:PATH_TRIALS], 2 + senders.ks[0], reply=2, readings=1)
    if mediation:
        readings = int(mediation.template.scope == "question")
        planner.add("attention", prompts, 2 + mediation.plan.draws, reply=1, readings=readings)


def price_workload(
    planner: Planner,
    workload: Workload,
    prompts: Sequence[Probe | Trial],
    layer_shares: Sequence[float],
    *,
    from_question: bool,
    blinds: bool,
) -> None:
    """The prompts are answered once for each share, which is that of the layers to recompute."""
    rules = workload.rules
    name = "control" if workload.is_control else KEEP_ONLY if blinds else "ablation"
    if workload.name != PROBES:
        name += f", {workload.name}"
    if from_question and not (workload.is_control or blinds):
        name += ", from the question on"
    reply = planner.reply_length(workload.name, rules)
    readings = len(workload.samplings) if from_question else 0
    prefills = sum(layer_shares)
    if from_question and parse_task(workload.name).base == UNANSWERABLE:
        prefills = readings = 0  # It is answered while the sweep has its contexts.
    planner.add(name, prompts, len(layer_shares), prefills, reply=reply, readings=readings)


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
