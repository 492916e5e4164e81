"""What is derived from a run's ablation results: the dissociation score, and warnings.

Both span several tasks or commands, so they are recomputed whenever the results are saved.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from locos._data.haystack import is_needle_set
from locos._data.tasks import lacks_tag
from locos._names import (
    NO_NEEDLE,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
    UNANSWERABLE,
    parse_ranking,
    parse_task,
)
from locos._run.folder import Run
from locos._run.records import (
    NOTHING_ABLATED,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    Condition,
    Overlap,
    is_cut,
)
from locos._stats import RESAMPLES, proportion_interval, unseen_share

ONE_GROUP = (
    "the trials are all of one group, such as questions on one text, and so cannot show how far "
    "another would differ."
)

# The paper's dissociation score uses ROUGE-L, which a shorter reply raises. This one uses accuracy.
BY_ACCURACY = "dissociation_accuracy"

# One task's outputs: condition -> trial id -> an output for each draw.
Results = dict[Condition, dict[str, list[AblationOutput]]]


def is_untagged(output: AblationOutput) -> bool:
    """Whether the reply was graded as a whole, so that reciting the context could be right."""
    return lacks_tag(parse_task(output.task).base, output.output)


def pooled(outputs: Iterable[AblationOutput]) -> Iterator[AblationOutput]:
    """The replies to all parametric tasks, relabelled as a single task per grader."""
    for output in outputs:
        name, options = parse_task(output.task)
        if name in PARAMETRIC_TASKS:
            own = {"id": f"{name}/{output.id}", "group": f"{name}/{output.group}", "kind": name}
            yield output.model_copy(update={"task": PARAMETRIC + options, **own})


def probes_beside(recall: str, tasks: Iterable[str]) -> str | None:
    """The probe task to set against the pooled task ``recall``.

    One with the same grader is preferred, but any will do, since ROUGE-L does not depend on it.
    """
    same = PROBES + parse_task(recall).options
    probes = (task for task in tasks if parse_task(task).base == PROBES)
    return min(probes, key=lambda task: (task != same, task), default=None)


def parametric_rows(outputs: Sequence[AblationOutput], seed: int) -> list[AblationRow]:
    """Accuracy over all parametric tasks, and the dissociation score.

    DS = (R0 - Rk) / R0 - (P0 - Pk) / P0 = Pk / P0 - Rk / R0, where R is ROUGE-L or accuracy on
    the probes, P is the parametric accuracy, 0 is the intact model and k the ablated one.
    """
    by_task = _by_task(outputs)
    return [
        row
        for task, recall in _by_task(pooled(outputs)).items()
        for row in _pooled_rows(task, recall, by_task, seed)
    ]


def _pooled_rows(
    task: str, recall: Results, by_task: dict[str, Results], seed: int
) -> Iterator[AblationRow]:
    kinds = {each: {draws[0].kind for draws in recall[each].values()} for each in recall}
    for condition, trials in recall.items():
        # Accuracies that pool different tasks cannot be compared.
        if kinds[condition] != kinds.get(NOTHING_ABLATED):
            continue
        right = [fmean(output.correct for output in draws) for draws in trials.values()]
        interval = proportion_interval(right, [draws[0].group for draws in trials.values()], seed)
        yield AblationRow.of(task, condition, "accuracy", interval, len(right))
        probes = probes_beside(task, (name for name in by_task if condition in by_task[name]))
        if condition == NOTHING_ABLATED or probes is None:
            continue
        sides = trials.values(), by_task[probes][condition].values()
        # Trials that all agree would give the bootstrap's interval no width.
        margin = unseen_share(min(len({draws[0].group for draws in side}) for side in sides))
        for metric, field in (("dissociation", "rouge_l"), (BY_ACCURACY, "correct")):
            rng = np.random.default_rng(seed)
            recall_kept = _ratio_to_intact(recall, condition, "correct", rng)
            scores = recall_kept - _ratio_to_intact(by_task[probes], condition, field, rng)
            # The score is undefined if the intact model scores 0 on either task.
            if np.isfinite(score := scores[0]):
                resampled = scores[np.isfinite(scores)]
                low, high = np.percentile(resampled if len(resampled) > 1 else np.nan, [2.5, 97.5])
                estimate = score, min(low, score - margin), max(high, score + margin)
                yield AblationRow.of(task, condition, metric, estimate, len(right))


def _ratio_to_intact(
    results: Results, condition: Condition, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Ablated / intact on the same trials: [observed, *bootstrap resamples of the groups]."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for trial, draws in results[condition].items():
        if intact := results[NOTHING_ABLATED].get(trial):
            pair = [fmean(getattr(o, metric) for o in each) for each in (draws, intact)]
            totals[draws[0].group] += pair
    if (n := len(totals)) < 2:
        ablated, baseline = sum(totals.values(), np.zeros(2))
        return np.array([ablated / baseline if baseline else np.nan, *[np.nan] * RESAMPLES])
    weights = np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), size=RESAMPLES)])
    ablated, baseline = (weights @ np.stack(list(totals.values()))).T
    return ablated / np.where(baseline > 0, baseline, np.nan)


def _by_task(outputs: Iterable[AblationOutput]) -> dict[str, Results]:
    found: dict[str, Results] = defaultdict(lambda: defaultdict(dict))
    for output in outputs:
        trials = found[output.task][Condition(output.heads, output.k, output.mode)]
        trials.setdefault(output.id, []).append(output)
    return found


def ablation_warnings(run: Run, *, holds_out: bool) -> Iterator[str]:
    """What a reader must know before comparing the results."""
    rows = run.ablation()
    ablated = {row.task for row in rows if row.k}
    if not holds_out and any(parse_task(task).base == PROBES for task in ablated):
        yield (
            "Nothing was held out: heads were ablated on the facts that found them, which "
            "overstates their effect."
        )
    yield from _overlap_warnings(run.manifest.overlap, ablated)
    yield from _reply_warnings(rows, run.ablation_outputs())
    yield from _size_warnings(rows)
    yield from _dissociation_warnings(rows)
    yield from _padding_warnings(run)
    yield from _head_set_warnings(run.ablated_heads(), run.manifest.controls_follow)


def _overlap_warnings(by_task: Mapping[str, Overlap], ablated: set[str]) -> Iterator[str]:
    for task, found in by_task.items():
        if found.left_out:
            rows = "needles" if is_needle_set(parse_task(task).base) else "rows"
            yield f"{task}: {found.left_out} of its {rows} chose the heads, and are left out."
        if found.tested and task in ablated:
            yield (
                f"{task}: {found.tested} of its trials overlap with those that chose the heads, "
                "which overstates their effect."
            )


def _reply_warnings(
    rows: Sequence[AblationRow], outputs: Sequence[AblationOutput]
) -> Iterator[str]:
    ungraded = TEXT, NO_NEEDLE, UNANSWERABLE
    graded = [line for line in outputs if parse_task(line.task).base not in ungraded]
    totals = Counter(line.task for line in graded)
    lost = Counter(line.task for line in graded if is_cut(line.ending) and not line.correct)
    if lost:
        counts = ", ".join(f"{count} of {totals[task]} on {task}" for task, count in lost.items())
        yield (
            f"Some replies were cut at the token limit without the answer, and count as wrong: "
            f"{counts}. To see whether they would have reached it, ablate again with a higher "
            "--max-new-tokens."
        )
    if untagged := Counter(line.task for line in graded if is_untagged(line)):
        counts = ", ".join(f"{n} of {totals[task]} on {task}" for task, n in untagged.items())
        yield (
            f"Some replies close no answer tag, and count as right if the answer is anywhere in "
            f"them: {counts}. No verdict rests on them."
        )
    # The contribution is measured on the detection trials, and not on the task's.
    on_task = (row for row in rows if row.task in totals and row.metric != "contribution")
    no_interval = (row.task for row in on_task if math.isnan(row.ci_low))
    if tasks := ", ".join(dict.fromkeys(no_interval)):
        yield f"There is no interval on {tasks}: {ONE_GROUP}"


def _size_warnings(rows: Sequence[AblationRow]) -> Iterator[str]:
    """In an older run, the rows of one task may come from different trials."""
    sizes = defaultdict(set)
    for row in rows:
        # Rows by kind of probe, and pooled rows, would repeat the warning of their task.
        name = parse_task(row.task)
        derived = name.base == PARAMETRIC or name.probe_kind is not None
        if row.metric in ("accuracy", "loss") and not derived:
            sizes[row.task].add(row.n)
    for task, found in sizes.items():
        if len(found) > 1:
            yield (
                f"The rows of {task} come from different numbers of trials "
                f"({', '.join(map(str, sorted(found)))}). To compare them, ablate that task again."
            )


def _dissociation_warnings(rows: Sequence[AblationRow]) -> Iterator[str]:
    """Conditions that were measured on only some of the parametric tasks have no pooled row."""
    conditions = defaultdict(set)
    for row in rows:
        base, options = parse_task(row.task)
        conditions[base].add((options, row.heads, row.k, row.mode))
    tasks = [task for task in conditions if task in PARAMETRIC_TASKS]
    measured = {each for task in tasks for each in conditions[task]}
    if lacking := sorted(measured - conditions[PARAMETRIC]):
        sets = ", ".join(dict.fromkeys(f"{heads} at k = {k}" for _, heads, k, _ in lacking))
        names = ",".join(tasks)
        yield f"There is no dissociation score for {sets}. Ablate them with --tasks {names}."


def _padding_warnings(run: Run) -> Iterator[str]:
    """Only for head sets that were stored before ties were broken at random."""
    sets = [each for each in run.ablated_heads() if each.tied is None]
    for name in run.detection.detectors:
        most = max((each.k for each in sets if each.heads == name), default=0)
        if most and (scored := len(run.scores(name)._scored(most))) < most:
            yield (
                f"Only {scored} heads have a {name} score above 0. Its larger sets are filled up "
                "with the first heads of the model."
            )


def _head_set_warnings(sets: Sequence[AblatedHeads], follow: str | None) -> Iterator[str]:
    tested = {(each.heads, each.k): set(each.ablated) for each in sets}
    tied = defaultdict(list)
    # For a random control and its ranking, the least k at which they share a head.
    overlap_from: dict[tuple[str, str], int] = {}
    for each in sorted(sets, key=lambda each: each.k):
        if each.tied:
            tied[each.heads].append(f"{each.tied} of {each.k}")
        followed = parse_ranking(each.heads).follows or follow or ""
        shared = tested.get((followed, each.k), set()) & {*each.ablated}
        if shared and parse_ranking(each.heads).control == "layer-random":
            overlap_from.setdefault((each.heads, followed), each.k)
    for name, counts in tied.items():
        yield f"{name} has ties at the cut, so heads were drawn at random: {', '.join(counts)}."
    for (name, followed), k in overlap_from.items():
        yield f"At k = {k}, {name} includes some of the top {followed} heads."
