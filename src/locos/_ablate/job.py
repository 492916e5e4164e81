"""The ablate job: answer tasks with heads ablated, for ``locos ablate`` and ``locos.evaluate``.

Both call `run_ablation`, whose steps are:

1. --tasks become workloads (workloads.py), and --heads and --k sets of heads (head_sets.py).
2. `AblationStage` (stage.py) makes a `Measurement` of each workload. That gives the runner a job,
   with a key for each trial and set of heads. --dry-run only estimates its cost.
3. For each batch, the `Engine` prefills and decodes under a `Replace` edit. With --scope question
   or keep-only, it prefills intact, and decodes under several edits at once (question_sweep.py).
4. The replies are graded, and the means for each task, ranking and k go into the journal, from
   which every result file is written.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from uuid import uuid4

from locos._ablate.head_sets import HeadPlan
from locos._ablate.mediation import MediationTest
from locos._ablate.server import command_words
from locos._ablate.serving import serve_replies
from locos._ablate.stage import AblationStage
from locos._ablate.workloads import Grader, History, TaskSet, Workload
from locos._data.files import Rows
from locos._detect.job import restore_detection
from locos._detect.paths import PATH_TRIALS
from locos._detectors import is_joint
from locos._errors import InputError, warn
from locos._heads import Head
from locos._names import (
    KEEP_ONLY,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    UNANSWERABLE,
    parse_task,
)
from locos._options import AblateSettings, DetectSettings
from locos._run import migrate
from locos._run.dry_run import Plan, Planner
from locos._run.folder import Run
from locos._run.own_code import code_hash, imported
from locos._run.runner import means_key
from locos._run.workspace import Workspace
from locos._text.encoding import Trial
from locos._text.probe import Probe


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
