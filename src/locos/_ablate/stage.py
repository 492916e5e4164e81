"""Ablation as a stage of a run: what it adds to the tables, and what it measures again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import product
from statistics import fmean

import numpy as np

from locos._ablate.head_sets import FOLLOWING, HeadPlan
from locos._ablate.mediation import measure_mediation, mediation_plan
from locos._ablate.workloads import History, Seen, TaskSet, Workload
from locos._detect.ranking import chance_of, count_cut
from locos._errors import InputError, warn
from locos._heads import as_head
from locos._model.decoding import Sampling
from locos._names import LITERAL, NO_NEEDLE, PROBES, Ablation, parse_task
from locos._run import migrate
from locos._run.folder import Run
from locos._run.journal import Journal, Point, content_key
from locos._run.records import (
    CUT,
    NOTHING_ABLATED,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    Condition,
    is_cut,
)
from locos._run.runner import Answered, Job, Runner, reply_job, reply_key
from locos._run.sources import ProbeSource
from locos._run.workspace import Workspace
from locos._stats import mean_interval, proportion_interval
from locos._text.encoding import Encoder, Trial
from locos._text.replies import graded_ending, rouge_l

# Under each condition, the ablation of each draw of its heads.
Conditions = Mapping[Condition, Sequence[Ablation]]


def conditions_of(
    sets: Iterable[AblatedHeads], template: Ablation
) -> dict[Condition, list[Ablation]]:
    """The intact model comes first."""
    found = defaultdict(list, {NOTHING_ABLATED: [template]})
    for each in sets:
        ablation = replace(template, heads=tuple(map(as_head, each.ablated)))
        found[Condition(each.heads, each.k, template.label)].append(ablation)
    return dict(found)


def calibration_for(
    workload: Workload, conditions: Conditions, source: ProbeSource, encoder: Encoder
) -> list[Trial]:
    """The prompts that a workload's means are taken over; none, if no condition needs means."""
    if not any(each.heads and each.needs_means for draws in conditions.values() for each in draws):
        return []
    return workload.rules.encoder.encode_all(workload.calibration) or source.calibration(encoder)


def keep_finished_replies(
    journal: Journal,
    workload: Workload,
    trials: Sequence[Trial],
    conditions: Conditions,
    calibration: Sequence[Trial],
) -> None:
    """A greedy reply that ended by itself is the same under any higher limit."""
    rules, earlier = workload.rules, workload.earlier_limit
    if earlier is None or earlier >= rules.max_new_tokens or any(workload.samplings):
        return
    before = replace(workload, rules=replace(rules, max_new_tokens=earlier))
    jobs = (ablation_jobs(each, trials, conditions, calibration) for each in (before, workload))
    for (old, *_), (new, *_) in zip(*jobs, strict=True):
        for condition, indices in new.missing(journal).items():
            replies = {
                new.keys[i] + condition: old.load(journal, old.keys[i] + condition)
                for i in sorted(indices)
            }
            ended = (key for key, r in replies.items() if r and r.ending and not is_cut(r.ending))
            journal.learn({key: replies[key] for key in ended})


def ablation_jobs(
    workload: Workload,
    trials: Sequence[Trial],
    conditions: Conditions,
    calibration: Sequence[Trial],
) -> Iterator[tuple[Job, list[Condition], Sampling | None]]:
    """A job for each sampling seed and mode, with the name of each of its ablations."""
    label = f"{'Control' if workload.is_control else 'Ablating'}, {workload.name}"
    # Ablations of one mode share their means, and as many layers as they can.
    by_mode = defaultdict(list)
    for condition, draws in conditions.items():
        for ablation in draws:
            by_mode[ablation.label].append((condition, ablation))
    for sampling, asked in product(workload.samplings, by_mode.values()):
        names, ablations = zip(*asked, strict=True)
        job = reply_job(label, trials, workload.rules, ablations, calibration, sampling)
        yield job, [*names], sampling


def measure(
    runner: Runner,
    workload: Workload,
    trials: Sequence[Trial],
    conditions: Conditions,
    calibration: Sequence[Trial],
    seed: int,
) -> dict[Condition, Point]:
    """Answer and grade a workload under each condition. Only what the journal lacks is computed."""
    replies = defaultdict(list)
    for job, names, _ in ablation_jobs(workload, trials, conditions, calibration):
        for condition, own in zip(names, runner.run(job), strict=True):
            replies[condition].append(own)
    return {each: _point(workload, each, trials, replies[each], seed) for each in conditions}


def _point(
    workload: Workload,
    condition: Condition,
    trials: Sequence[Trial],
    draws: Sequence[Sequence[Answered]],
    seed: int,
) -> Point:
    graded = [
        [_graded(workload, condition, draw, t, r) for t, r in zip(trials, own, strict=True)]
        for draw, own in enumerate(draws)
    ]
    by_trial = list(zip(trials, zip(*graded, strict=True), strict=True))
    parts = {workload.name: by_trial}
    kinds = dict.fromkeys(trial.probe.kind for trial in trials)
    is_control = parse_task(workload.name).base in (LITERAL, NO_NEEDLE)
    for kind in kinds if len(kinds) > 1 and not is_control else ():
        parts[f"{workload.name}:{kind}"] = [pair for pair in by_trial if pair[0].probe.kind == kind]
    rows = [row for name in parts for row in _means(workload, name, condition, parts[name], seed)]
    return Point(rows, [output for draw in graded for output in draw])


def _graded(
    workload: Workload, condition: Condition, draw: int, trial: Trial, reply: Answered
) -> AblationOutput:
    probe, logprob = trial.probe, reply.gold_logprob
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
        **reply._asdict(),
        **condition._asdict(),
    )


def _means(
    workload: Workload,
    task: str,
    condition: Condition,
    by_trial: Sequence[tuple[Trial, Sequence[AblationOutput]]],
    seed: int,
) -> Iterator[AblationRow]:
    """Each metric's mean over trials. A trial is averaged over the draws first."""
    probes, n = [trial.probe for trial, _ in by_trial], len(by_trial)
    served = any(output.gold_logprob is None for _, own in by_trial for output in own)
    for metric in (m for m in workload.metrics if not (served and m == "gold_logprob")):
        field = "correct" if metric == "accuracy" else metric
        values = [fmean(getattr(each, field) for each in own) for _, own in by_trial]
        interval = proportion_interval if metric == "accuracy" else mean_interval
        found = interval(values, [probe.group for probe in probes], seed)
        yield AblationRow.of(task, condition, metric, found, n)
    endings = [output.ending for _, own in by_trial for output in own]
    if workload.grade and (cut := count_cut(endings)) is not None:
        yield AblationRow.of(task, condition, CUT, [cut * n / len(endings)] * 3, n)
    if condition == NOTHING_ABLATED and (chance := chance_of(probes)) is not None:
        yield AblationRow.of(task, condition, "chance", [chance] * 3, n)


# The detector whose scores say how much a head writes towards or against the answer.
_WRITTEN = "dla"


def history(space: Workspace) -> History:
    if space.found is None:
        return History()
    measured, manifest = space.tables.conditions(), space.run.manifest
    return History(
        {task: own[NOTHING_ABLATED] for task, own in measured.items() if NOTHING_ABLATED in own},
        manifest.reply_limits,
        [task for task, own in measured.items() if len(own) > 1],
        seeds={task: own.get(NOTHING_ABLATED, 1) for task, own in space.tables.draws().items()},
        **migrate.task_rules(manifest),
    )


class AblationStage:
    """Adds to a run's ablation results. All rows of one task rest on the same trials."""

    def __init__(self, space: Workspace, sweep: TaskSet, plan: HeadPlan) -> None:
        self._space, self._sweep, run = space, sweep, space.run
        follow, stored = run.manifest.controls_follow, space.tables.head_sets()
        self._plan = plan.in_run(follow, stored) if plan.detectors else plan
        if {*plan.names} & {*FOLLOWING}:
            run.manifest.controls_follow = self._plan.reference
        self._encoder = space.encoder(thinks=run.settings.thinking)
        self.workloads = sweep.workloads(space.source, self._encoder, self._seen)
        if not sweep.settings.side_checks:
            self.workloads = [each for each in self.workloads if not each.is_control]
        self.trials = {w.name: w.rules.encoder.encode_all(w.probes) for w in self.workloads}
        self._hashes = {workload.name: self._hash(workload) for workload in self.workloads}
        contents = {name: [content_key(heads)] for name, heads in plan.files.items()}
        _bind_names(run, contents | {w.name: w.contents for w in self.workloads if w.contents})
        if sweep.grader:
            run.manifest.graders[sweep.grader.suffix] = sweep.grader.reference
        self._sets = self._plan.sets(run.scores)
        self._asked = conditions_of(self._sets, sweep.settings.template)
        # A forced answer cannot follow thinking.
        relay = mediation_plan(plan, sweep.settings.template, run.manifest.relay)
        self.relay = relay if sweep.settings.side_checks and not run.settings.thinking else None

    def asked(self, workload: Workload) -> Conditions:
        return (
            {NOTHING_ABLATED: self._asked[NOTHING_ABLATED]} if workload.is_control else self._asked
        )

    def conditions(self, workload: Workload) -> Conditions:
        """Those asked for, with any further draws that the run has of them.

        The run's others join them, if those rest on other trials or replies.
        """
        space, asked = self._space, self.asked(workload)
        stands = space.run.manifest.task_hashes.get(workload.name) == self._hashes[workload.name]
        earlier, sets = space.tables.draws()[workload.name], space.tables.head_sets()
        # The intact model answers once for each seed.
        draws = {c: n // earlier.get(NOTHING_ABLATED, 1) or 1 for c, n in earlier.items()}
        return dict(asked) | {
            condition: [
                Ablation.of_label(map(as_head, each.ablated), condition.mode)
                for each in sets
                if (each.heads, each.k) == condition[:2] and each.draw < count
            ]
            for condition, count in draws.items()
            if (count > len(asked[condition]) if condition in asked else not stands)
        }

    def calibration(self, workload: Workload, conditions: Conditions) -> list[Trial]:
        return calibration_for(workload, conditions, self._space.source, self._encoder)

    def reuse_replies(self) -> None:
        for workload in self.workloads:
            trials, conditions = self.trials[workload.name], self.conditions(workload)
            calibration = self.calibration(workload, conditions)
            keep_finished_replies(self._space.journal, workload, trials, conditions, calibration)

    def run(
        self, serve: Callable[["AblationStage"], None] | None = None
    ) -> list[tuple[str, str, int, str]]:
        """Gives the task, heads, k and mode of each point that was asked for.

        ``serve`` may put replies in the journal first. The rest are computed here.
        """
        space, points = self._space, list[Point]()
        manifest = space.run.manifest
        for workload in self.workloads:
            self._say_what_changes(workload, self.conditions(workload))
        self.reuse_replies()
        if serve:
            serve(self)
        for workload in self.workloads:
            trials, conditions = self.trials[workload.name], self.conditions(workload)
            calibration = self.calibration(workload, conditions)
            found = measure(
                space.load_runner(), workload, trials, conditions, calibration, manifest.seed
            )
            if parse_task(workload.name).base == PROBES:
                for condition, row in _contributions(space.run, workload.name, conditions):
                    found[condition].rows.append(row)
                if self.relay:
                    asked = trials, workload.rules, self._sweep.settings.template, calibration
                    manifest.relay = measure_mediation(
                        space.load_runner(), self.relay, space.run.scores, *asked, manifest.seed
                    )
            points += found.values()

        # What the names stand for is stored before any row that uses them.
        hashes = self._hashes
        manifest.task_hashes = {
            k: v for k, v in manifest.task_hashes.items() if hashes.get(k, v) == v
        }
        if limit := self._sweep.settings.max_new_tokens:
            manifest.reply_limits |= dict.fromkeys(hashes, limit)
        space.save_manifest()
        space.tables.add(points, self._sets)
        space.run.manifest.task_hashes |= hashes
        space.run.manifest.overlap |= {w.name: w.overlap for w in self.workloads}
        return [(w.name, *condition) for w in self.workloads for condition in self.asked(w)]

    def _seen(self, task: str) -> Seen:
        """A further probe set counts once a ranking that it chose is tested on the task."""
        run, earlier = self._space.run, self._space.tables.conditions().get(task, {})
        sets = self._plan.probe_sets(condition.heads for condition in earlier)
        further = [t for name in sets for t in run.other_records.get(name, ())]
        leave_out = self._sweep.settings.drop_overlap and not self._sweep.keep_overlap
        return Seen(run.trials() + further, leave_out)

    def _hash(self, workload: Workload) -> str:
        keys = [reply_key(trial, workload.rules) for trial in self.trials[workload.name]]
        samplings = [each and astuple(each) for each in workload.samplings]
        grader = self._sweep.grader and (self._sweep.grader.code_hash, workload.graded_on)
        # Rows that an earlier rule graded lack this ending, and so are graded again.
        return content_key(keys, samplings, grader) + "+2" * (not grader)

    def _say_what_changes(self, workload: Workload, conditions: Conditions) -> None:
        space, task, trials = self._space, workload.name, self.trials[workload.name]
        earlier = space.tables.conditions().get(task, {})
        stored = space.run.manifest.task_hashes.get(task)
        if not earlier or (stored and self._hashes[task].startswith(stored)):
            return
        sizes, keys = (
            {*earlier.values()},
            (reply_key(t, workload.rules, workload.samplings[0]) for t in trials),
        )
        if task not in space.run.manifest.task_hashes:
            if sizes == {len(trials)} and all(map(space.journal.get, keys)):
                return
            # An older run's rows may rest on tokens that nothing makes any more.
            if space.writes:
                space.run.keep_copy(migrate.OLD_ROWS)
        elif len(trials) < max(sizes) and space.writes and not workload.is_control:
            space.run.keep_copy(f"{max(sizes)}-held-out-trials")
        if len(conditions) > len(self.asked(workload)):
            warn(
                f"The run's earlier rows of {task} rest on other trials, tokens or limits "
                f"({max(sizes)} trials; now {len(trials)}). So that none is mixed with the new, "
                "they are all measured again. Stored replies are not computed twice."
            )


def _contributions(
    run: Run, task: str, conditions: Conditions
) -> Iterator[tuple[Condition, AblationRow]]:
    """How much the ablated heads wrote towards or against the answer, on the detection trials."""
    if _WRITTEN not in run.detection.detectors or not run.trial_scores(_WRITTEN).size:
        return
    sizes, heads = np.abs(run.trial_scores(_WRITTEN)), run.manifest.model.shape.heads
    groups = [trial.group for trial in run.trials() if trial.passed]
    for condition, draws in conditions.items():
        if columns := [heads.index(head) for ablation in draws for head in ablation.heads]:
            found = mean_interval(sizes[:, columns].mean(1), groups, run.manifest.seed)
            yield condition, AblationRow.of(task, condition, "contribution", found, len(groups))


def _bind_names(run: Run, contents: Mapping[str, Sequence[str]]) -> None:
    """In one run's results, the name of a file or a task stands for one content."""
    bound = run.manifest.ablation_files
    for name, hashes in contents.items():
        if bound.get(name, hashes[0]) not in hashes:
            raise InputError(
                f"{name} has changed since {run.path} ablated with it, and the results would be "
                f"mixed.{migrate.why_changed(run.manifest, name)} Give a new version of a file "
                "another name."
            )
        bound[name] = hashes[0]
