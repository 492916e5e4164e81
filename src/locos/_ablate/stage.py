"""Measuring: from workloads and sets of heads to graded replies and the rows of ablation.csv.

An `AblationStage` makes a `Measurement` of each workload. `Measurement.run` hands its jobs to
`Runner.run` (in _run/runner.py), which generates the replies with the heads ablated.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean

import numpy as np

from locos._ablate.head_sets import FOLLOWING, HeadPlan, heads_in
from locos._ablate.mediation import MediationTest, senders_plan
from locos._ablate.workloads import Grader, TaskSet, Workload
from locos._detect.paths import PATH_TRIALS, measure_paths
from locos._detect.ranking import chance_of, count_cut
from locos._errors import InputError, warn
from locos._heads import Head
from locos._model.decoding import Sampling
from locos._names import KEEP_ONLY, LITERAL, NO_NEEDLE, PROBES, UNANSWERABLE, Ablation, parse_task
from locos._run import migrate
from locos._run.folder import DamagedRunError, Run
from locos._run.journal import Journal, Point, content_key
from locos._run.records import (
    CUT,
    NOTHING_ABLATED,
    AblationOutput,
    AblationRow,
    Condition,
    TrialRecord,
    is_cut,
)
from locos._run.runner import Answered, Job, Runner, reply_job, reply_key
from locos._run.workspace import Workspace
from locos._stats import mean_interval, proportion_interval
from locos._text.encoding import Trial
from locos._text.replies import graded_ending, rouge_l

# A condition is a ranking, a k and a mode. It has one ablation for each draw of its heads.
Conditions = Mapping[Condition, Sequence[Ablation]]


@dataclass(frozen=True)
class Measurement:
    """One workload, tokenised, and the conditions under which it is to be answered."""

    workload: Workload
    trials: Sequence[Trial]
    conditions: Conditions
    # The intact model, and the conditions that the user asked for. Any others in ``conditions``
    # are the run's earlier ones, which are measured again.
    requested: Sequence[Condition]
    # The prompts that mean ablation averages over; none if no condition needs means.
    calibration: Sequence[Trial]
    # Of the trials and of how they are answered and graded. Rows are comparable if it is equal.
    hash: str

    def jobs(self) -> Iterator[tuple[Job, Sequence[Condition], Sampling | None]]:
        """A runner's job for each sampling seed and mode, with the condition of each ablation."""
        workload, calibration = self.workload, self.calibration
        # Ablations of one mode share their means, and the layers below their lowest head.
        by_mode = defaultdict(list)
        for condition, draws in self.conditions.items():
            for ablation in draws:
                by_mode[ablation.label].append((condition, ablation))
        for sampling, pairs in product(workload.samplings, by_mode.values()):
            conditions, ablations = zip(*pairs, strict=True)
            verb = "Control" if workload.is_control else "Ablating"
            verb = "Blinding" if any(each.blinds and each.heads for each in ablations) else verb
            job = reply_job(
                f"{verb}, {workload.name}",
                self.trials,
                workload.rules,
                ablations,
                calibration,
                sampling,
                self._follow_ups,
            )
            yield job, conditions, sampling

    @cached_property
    def _follow_ups(self) -> dict[int, Trial]:
        """Those whose context has the same tokens as their trial's, and that need no second run."""
        others = self.workload.rules.encoder.encode_all(self.workload.follow_ups)
        return {
            index: other
            for index, (trial, other) in enumerate(zip(self.trials, others, strict=False))
            if other.tokens[: other.context] == trial.tokens[: trial.context]
            and not other.before_gold
        }

    def run(self, runner: Runner, seed: int) -> dict[Condition, Point]:
        """Answer and grade the trials. The runner computes only what the journal lacks."""
        replies = defaultdict(list)
        for job, conditions, _ in self.jobs():
            for condition, draw in zip(conditions, runner.run(job), strict=True):
                replies[condition].append(draw)
        return {each: self._point(each, replies[each], seed) for each in self.conditions}

    def _point(self, condition: Condition, draws: Sequence[Sequence[Answered]], seed: int) -> Point:
        """The graded replies, and their means over all trials and over each kind of question."""
        workload, trials = self.workload, self.trials
        graded = [
            [_graded(workload, condition, draw, t, r) for t, r in zip(trials, replies, strict=True)]
            for draw, replies in enumerate(draws)
        ]
        by_trial = list(zip(trials, zip(*graded, strict=True), strict=True))
        rows = list(_mean_rows(workload, workload.name, condition, by_trial, seed))
        kinds = dict.fromkeys(trial.probe.kind for trial in trials)
        if len(kinds) > 1 and parse_task(workload.name).base not in (
            LITERAL,
            NO_NEEDLE,
            UNANSWERABLE,
        ):
            for kind in kinds:
                of_kind = [(trial, each) for trial, each in by_trial if trial.probe.kind == kind]
                rows += _mean_rows(workload, f"{workload.name}:{kind}", condition, of_kind, seed)
        return Point(rows, [output for draw in graded for output in draw])

    def reuse_finished_replies(self, journal: Journal) -> None:
        """When the token limit is raised, greedy replies that ended before the old one stay."""
        rules, earlier = self.workload.rules, self.workload.earlier_limit
        if earlier is None or earlier >= rules.max_new_tokens or any(self.workload.samplings):
            return
        before = replace(self.workload, rules=replace(rules, max_new_tokens=earlier))
        old_jobs = replace(self, workload=before).jobs()
        for (old, _, _), (new, _, _) in zip(old_jobs, self.jobs(), strict=True):
            for condition, indices in new.missing(journal).items():
                replies = {
                    new.key(i, condition): old.load(journal, old.key(i, condition))
                    for i in sorted(indices)
                }
                ended = (
                    key for key, r in replies.items() if r and r.ending and not is_cut(r.ending)
                )
                journal.learn({key: replies[key] for key in ended})


class AblationStage:
    """One set of tasks under one plan of heads, as an addition to a run's results.

    Making a stage decides what is to be measured, and ``run`` measures and stores it.
    ``head_lists`` and ``found_by`` are those of ``run_ablation``.
    """

    def __init__(
        self,
        space: Workspace,
        tasks: TaskSet,
        head_lists: Mapping[str, list[Head]] | None = None,
        found_by: Mapping[str, str] | None = None,
    ) -> None:
        self._space, self._tasks = space, tasks
        run, template = space.run, tasks.settings.template
        manifest, detectors = run.manifest, run.detection.detectors
        plan = self._plan = HeadPlan.of(tasks.settings, manifest.model.shape, detectors, head_lists)
        if detectors or plan.lists:
            self._plan = plan.in_run(manifest.controls_follow, space.tables.head_sets())
        if set(plan.names) & set(FOLLOWING):
            manifest.controls_follow = self._plan.reference

        self._encoder = space.encoder(thinks=run.settings.thinking)
        workloads = tasks.workloads(space.source, self._encoder, self._detection_trials)
        contents = {name: [content_key(heads)] for name, heads in plan.lists.items()}
        _bind_names(run, contents | {w.name: w.contents for w in workloads if w.contents})
        if tasks.grader:
            manifest.graders[tasks.grader.suffix] = tasks.grader.reference

        self._sets = self._plan.sets(run.scores)
        self.measurements = [self._measurement(workload) for workload in workloads]
        self.mediation = MediationTest.of(run, plan, template, found_by or {})
        earlier: list[str] = []
        if template.blinds:  # Only keep-only's default number of senders depends on them.
            with suppress(DamagedRunError):
                earlier = [sender.heads for sender in run.senders()]
        self.senders = senders_plan(plan, tasks.settings, earlier)
        for measurement in self.measurements:
            if not space.read_only:
                self._protect_earlier_rows(measurement)
            measurement.reuse_finished_replies(space.journal)

    def run(self) -> list[tuple[str, str, int, str]]:
        """Returns the task, heads, k and mode of each point that was asked for."""
        space, run, points = self._space, self._space.run, list[Point]()
        for each in self.measurements:
            runner, workload = space.load_runner(), each.workload
            measured = each.run(runner, run.manifest.seed)
            if parse_task(workload.name).base == PROBES:
                for condition, row in _contributions(run, workload.name, each.conditions):
                    measured[condition].rows.append(row)
                if self.mediation:
                    run.manifest.relay = self.mediation.measure(
                        runner, run, each.trials, workload.rules, each.calibration
                    )
            points += measured.values()
        self._store(points)
        for each in self.measurements:
            if self.senders and parse_task(each.workload.name).base == PROBES:
                self._add_paths(self.senders, each)
        return [(m.workload.name, *each) for m in self.measurements for each in m.requested]

    def _add_paths(self, plan: HeadPlan, measurement: Measurement) -> None:
        space, run, trials = self._space, self._space.run, measurement.trials[:PATH_TRIALS]
        (senders,), rules = plan.sets(run.scores), measurement.workload.rules
        if not (heads := heads_in(senders)):
            return
        found = measure_paths(
            space.load_runner(), trials, rules, heads, run.settings, senders.heads
        )
        if not found:
            warn(f"There are no paths: none of the {len(trials)} probes was answered correctly.")
        elif space.writes:
            run.save_paths(found._senders, found._rows)

    def _store(self, points: Sequence[Point]) -> None:
        """The order is such that, after a crash, no hash vouches for rows of other trials."""
        space, hashes = self._space, {m.workload.name: m.hash for m in self.measurements}
        manifest = space.run.manifest
        manifest.task_hashes = {
            task: old for task, old in manifest.task_hashes.items() if hashes.get(task, old) == old
        }
        if limit := self._tasks.settings.max_new_tokens:
            manifest.reply_limits |= dict.fromkeys(hashes, limit)
        space.save_manifest()
        space.tables.add(points, self._sets)
        # Saving may have replaced the manifest with the leading process's.
        manifest = space.run.manifest
        manifest.task_hashes |= hashes
        manifest.overlap |= {m.workload.name: m.workload.overlap for m in self.measurements}

    def _detection_trials(self, task: str) -> list[TrialRecord]:
        """Those of an extra probe set count once a ranking from it is tested on the task."""
        run, earlier = self._space.run, self._space.tables.conditions().get(task, {})
        probe_sets = self._plan.probe_sets(condition.heads for condition in earlier)
        others = [t for name in probe_sets for t in run.other_records.get(name, ())]
        return run.ranking_trials() + others

    def _measurement(self, workload: Workload) -> Measurement:
        space, template = self._space, self._tasks.settings.template
        encoder = workload.rules.encoder
        trials = encoder.encode_all(workload.probes)
        # The text task is expected to have none.
        is_whole = workload.grade and any(probe.question is None for probe in workload.probes)
        if template.blinds:
            if not workload.is_control:
                _require_evidence(workload)
        elif template.scope == "question" and is_whole:
            warn(
                f"{workload.name} has prompts with no separate question. --scope question ablates "
                "those from their first token, as --scope all does."
            )
        task_hash = _task_hash(workload, trials, self._tasks.grader)
        requested = {NOTHING_ABLATED: [template]}
        for each in () if workload.is_control else self._sets:
            condition = Condition(each.heads, each.k, template.label)
            ablation = Ablation.of_label(template.label, heads_in(each), self._plan.shape)
            requested.setdefault(condition, []).append(ablation)
        conditions = requested | self._to_repeat(workload.name, task_hash, requested)
        calibration = []
        if any(each.heads and each.needs_means for draws in conditions.values() for each in draws):
            own_prompts = encoder.encode_all(workload.calibration)
            calibration = own_prompts or space.source.calibration(self._encoder)
        return Measurement(workload, trials, conditions, list(requested), calibration, task_hash)

    def _to_repeat(
        self, task: str, task_hash: str, requested: Conditions
    ) -> dict[Condition, list[Ablation]]:
        """The run's earlier conditions that have to be measured along with the requested ones.

        A requested one keeps any further draws that it had. If the task's trials have changed,
        all the others are repeated too, since every row of a task must use the same trials.
        """
        tables = self._space.tables
        has_changed = self._space.run.manifest.task_hashes.get(task) != task_hash
        repeats, sets = tables.draws()[task], tables.head_sets()
        # Each draw is answered once for each sampling seed, and the intact model has one draw.
        seeds = repeats.get(NOTHING_ABLATED, 1)
        draws = {condition: count // seeds or 1 for condition, count in repeats.items()}
        return {
            condition: [
                Ablation.of_label(condition.mode, heads_in(each), self._plan.shape)
                for each in sets
                if (each.heads, each.k) == (condition.heads, condition.k) and each.draw < count
            ]
            for condition, count in draws.items()
            if (count > len(requested[condition]) if condition in requested else has_changed)
        }

    def _protect_earlier_rows(self, measurement: Measurement) -> None:
        """If a task's rows will be replaced, warn, and copy them first if they would be a loss."""
        space, workload, trials = self._space, measurement.workload, measurement.trials
        sizes = set(space.tables.conditions().get(workload.name, {}).values())
        stored = space.run.manifest.task_hashes.get(workload.name)
        if not sizes or (stored and measurement.hash.startswith(stored)):
            return
        if stored is None:
            # An older run has no hash. If its replies are not in the journal under today's keys,
            # its prompts were different, and its rows cannot be made again.
            keys = (reply_key(trial, workload.rules, workload.samplings[0]) for trial in trials)
            if sizes == {len(trials)} and all(map(space.journal.get, keys)):
                return
            if space.writes:
                space.run.keep_copy(migrate.OLD_ROWS)
        elif len(trials) < max(sizes) and space.writes and not workload.is_control:
            space.run.keep_copy(f"{max(sizes)}-held-out-trials")
        if len(measurement.conditions) > len(measurement.requested):
            warn(
                f"The run's earlier rows of {workload.name} used other trials, tokens or limits "
                f"({max(sizes)} trials; now {len(trials)}). To keep them comparable with the new, "
                "they are all measured again. Stored replies are not computed twice."
            )


def _require_evidence(workload: Workload) -> None:
    if lacking := [probe.id for probe in workload.probes if not probe.evidence]:
        raise InputError(
            f"--mode keep-only hides the evidence from heads, but {len(lacking)} of the "
            f"{len(workload.probes)} trials of {workload.name} mark none, such as {lacking[0]}. "
            "Use the probes, or rows that all have `evidence`."
        )


def _task_hash(workload: Workload, trials: Sequence[Trial], grader: Grader | None) -> str:
    keys = [reply_key(trial, workload.rules) for trial in trials]
    samplings = [astuple(each) if each else None for each in workload.samplings]
    if grader:
        return content_key(keys, samplings, (grader.code_hash, workload.rows_hash))
    # "+2" is the version of the built-in grading. Rows from before it are graded again.
    return content_key(keys, samplings, None) + "+2"


def _bind_names(run: Run, contents: Mapping[str, Sequence[str]]) -> None:
    """Refuse a task or a file of heads whose content has changed since the run used its name."""
    bound = run.manifest.ablation_files
    for name, hashes in contents.items():
        if bound.get(name, hashes[0]) not in hashes:
            raise InputError(
                f"{name} has changed since {run.path} ablated with it, and the results would be "
                f"mixed.{migrate.why_changed(run.manifest, name)} Give the new version "
                "another name, or another run."
            )
        bound[name] = hashes[0]


def _graded(
    workload: Workload, condition: Condition, draw: int, trial: Trial, reply: Answered
) -> AblationOutput:
    probe, logprob = trial.probe, reply.gold_logprob
    if condition.mode == KEEP_ONLY:  # With every head kept, the reply is the intact model's.
        reply = reply._replace(kl=reply.kl or 0.0)
    if workload.rules.stop != "never":
        reply = reply._replace(ending=graded_ending(reply.ending, reply.output, probe))
    return AblationOutput(
        task=workload.name,
        id=probe.id,
        draw=draw,
        group=probe.group,
        kind=probe.kind,
        question=probe.question,
        evidence=" ".join(probe.text[start:end] for start, end in probe.evidence),
        answer=probe.answers[0],
        correct=bool(workload.grade and workload.grade(reply.output, probe)),
        rouge_l=rouge_l(reply.output, probe.answers),
        loss=None if workload.grade or logprob is None else -logprob / len(trial.gold),
        chance=probe.chance,
        prompt_tokens=len(trial.tokens),
        depth=probe.depth if probe.evidence else None,
        **reply._asdict(),
        **condition._asdict(),
    )


def _mean_rows(
    workload: Workload,
    task: str,
    condition: Condition,
    by_trial: Sequence[tuple[Trial, Sequence[AblationOutput]]],
    seed: int,
) -> Iterator[AblationRow]:
    """Each metric's mean over trials. A trial is averaged over its draws first."""
    probes, n = [trial.probe for trial, _ in by_trial], len(by_trial)
    outputs = [output for _, draws in by_trial for output in draws]
    for metric in [*workload.metrics, *["kl"] * (condition.mode == KEEP_ONLY)]:
        # A server gives no log-probabilities.
        if metric == "gold_logprob" and any(each.gold_logprob is None for each in outputs):
            continue
        field = "correct" if metric == "accuracy" else metric
        values = [fmean(getattr(each, field) for each in draws) for _, draws in by_trial]
        interval = proportion_interval if metric in ("accuracy", "rouge_l") else mean_interval
        estimate = interval(values, [probe.group for probe in probes], seed)
        yield AblationRow.of(task, condition, metric, estimate, n)
    # These two are exact, so the bounds of their intervals equal their values.
    if workload.grade and (cut := count_cut([each.ending for each in outputs])) is not None:
        yield AblationRow.of(task, condition, CUT, [cut * n / len(outputs)] * 3, n)
    if condition == NOTHING_ABLATED and (chance := chance_of(probes)) is not None:
        yield AblationRow.of(task, condition, "chance", [chance] * 3, n)


def _contributions(
    run: Run, task: str, conditions: Conditions
) -> Iterator[tuple[Condition, AblationRow]]:
    """The mean size of the ablated heads' direct logit attribution, on the detection trials."""
    if "dla" not in run.detection.detectors or not run.trial_scores("dla").size:
        return
    sizes, heads = np.abs(run.trial_scores("dla")), run.manifest.model.shape.heads
    groups = [trial.group for trial in run.trials() if trial.passed]
    for condition, draws in conditions.items():
        if columns := [heads.index(h) for each in draws if not each.blinds for h in each.heads]:
            estimate = mean_interval(sizes[:, columns].mean(1), groups, run.manifest.seed)
            yield condition, AblationRow.of(task, condition, "contribution", estimate, len(groups))
