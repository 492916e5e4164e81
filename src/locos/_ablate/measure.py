"""The causal test: held-out accuracy with sets of heads ablated."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean

from locos._ablate.workloads import Workload
from locos._detect.ranking import chance_of, count_cut
from locos._heads import as_head
from locos._model.decoding import Sampling
from locos._names import LITERAL, NO_NEEDLE, Ablation, parse_task
from locos._run.journal import Journal, Point
from locos._run.records import (
    CUT,
    NOTHING_ABLATED,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    Condition,
    is_cut,
)
from locos._run.runner import Answered, Job, Runner, reply_job
from locos._run.sources import ProbeSource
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
