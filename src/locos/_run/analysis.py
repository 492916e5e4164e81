"""What a reader must know before comparing a run's ablation results."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from locos._data.haystack import is_needle_set
from locos._names import (
    NO_NEEDLE,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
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
from locos._stats import RESAMPLES, proportion_interval

# By condition and by id, a trial's outputs over the draws.
Results = dict[Condition, dict[str, list[AblationOutput]]]


def pooled(outputs: Iterable[AblationOutput]) -> Iterator[AblationOutput]:
    """The replies to the parametric tasks, as those of one task for each grader."""
    for output in outputs:
        name, options = parse_task(output.task)
        if name in PARAMETRIC_TASKS:
            own = {"id": f"{name}/{output.id}", "group": f"{name}/{output.group}", "kind": name}
            yield output.model_copy(update={"task": PARAMETRIC + options, **own})


def probes_beside(recall: str, tasks: Iterable[str]) -> str | None:
    """The probes with the same grader as ``recall``, or else any: no grader changes ROUGE-L."""
    same = PROBES + parse_task(recall).options
    probes = (task for task in tasks if parse_task(task).base == PROBES)
    return min(probes, key=lambda task: (task != same, task), default=None)


def parametric_rows(outputs: Sequence[AblationOutput], seed: int) -> list[AblationRow]:
    """Accuracy over all parametric tasks, and DS = (R0 - Rk) / R0 - (P0 - Pk) / P0.

    R is ROUGE-L on the probes and P the parametric accuracy.
    """
    asked, recalls = _by_task(outputs), _by_task(pooled(outputs)).items()
    return [row for task, recall in recalls for row in _rows(task, recall, asked, seed)]


def _rows(
    task: str, recall: Results, asked: dict[str, Results], seed: int
) -> Iterator[AblationRow]:
    kinds = {each: {draws[0].kind for draws in recall[each].values()} for each in recall}
    for condition, trials in recall.items():
        # Accuracies that pool different tasks cannot be compared.
        if kinds[condition] != kinds.get(NOTHING_ABLATED):
            continue
        right = [fmean(output.correct for output in draws) for draws in trials.values()]
        interval = proportion_interval(right, [draws[0].group for draws in trials.values()], seed)
        yield AblationRow.of(task, condition, "accuracy", interval, len(right))
        probes = probes_beside(task, (name for name in asked if condition in asked[name]))
        if condition == NOTHING_ABLATED or probes is None:
            continue
        rng = np.random.default_rng(seed)
        known = _ratio_to_intact(recall, condition, "correct", rng)
        scores = known - _ratio_to_intact(asked[probes], condition, "rouge_l", rng)
        # Where the intact model scores 0, there is no share to lose.
        if np.isfinite(scores[0]):
            resampled = scores[np.isfinite(scores)]
            low, high = np.percentile(resampled if len(resampled) > 1 else np.nan, [2.5, 97.5])
            found = scores[0], min(low, scores[0]), max(high, scores[0])
            yield AblationRow.of(task, condition, "dissociation", found, len(right))


def _ratio_to_intact(
    results: Results, condition: Condition, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Ablated over intact on the same trials: as measured, then in each resample of the groups."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for trial, draws in results[condition].items():
        if intact := results[NOTHING_ABLATED].get(trial):
            pair = [fmean(getattr(o, metric) for o in each) for each in (draws, intact)]
            totals[draws[0].group] += pair
    if (n := len(totals)) < 2:
        ablated, whole = sum(totals.values(), np.zeros(2))
        return np.array([ablated / whole if whole else np.nan, *[np.nan] * RESAMPLES])
    weights = np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), size=RESAMPLES)])
    ablated, whole = (weights @ np.stack(list(totals.values()))).T
    return ablated / np.where(whole > 0, whole, np.nan)


def _by_task(outputs: Iterable[AblationOutput]) -> dict[str, Results]:
    found: dict[str, Results] = defaultdict(lambda: defaultdict(dict))
    for output in outputs:
        trials = found[output.task][Condition(output.heads, output.k, output.mode)]
        trials.setdefault(output.id, []).append(output)
    return found


ONE_GROUP = (
    "the trials are all of one group, such as questions on one text, and so cannot show how far "
    "another would differ."
)

OVERLAP = (
    "Nothing was held out: heads were ablated on the facts that found them, which overstates "
    "their effect."
)


def ablation_warnings(run: Run, *, holds_out: bool) -> list[str]:
    rows = run.ablation()
    overlaps = not holds_out and any(parse_task(row.task).base == PROBES for row in rows)
    return [
        *[OVERLAP] * overlaps,
        *overlap_warnings(run.manifest.overlap),
        *reply_warnings(rows, run.ablation_outputs()),
        *_mixed_sizes(rows),
        *_unpooled(rows),
        *_padded(run),
        *head_warnings(run.ablated_heads(), run.manifest.controls_follow),
    ]


def overlap_warnings(by_task: Mapping[str, Overlap]) -> Iterator[str]:
    for task, found in by_task.items():
        if found.left_out:
            rows = "needles" if is_needle_set(parse_task(task).base) else "rows"
            yield f"{task}: {found.left_out} of its {rows} chose the heads, and are left out."
        if found.tested:
            yield (
                f"{task}: {found.tested} of its trials overlap with those that chose the heads, "
                "which overstates their effect."
            )


def reply_warnings(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput]) -> Iterator[str]:
    graded = [line for line in outputs if parse_task(line.task).base not in (TEXT, NO_NEEDLE)]
    totals = Counter(line.task for line in graded)
    lost = Counter(line.task for line in graded if is_cut(line.ending) and not line.correct)
    if lost:
        counts = ", ".join(f"{count} of {totals[task]} on {task}" for task, count in lost.items())
        yield (
            f"Some replies were cut at the token limit without the answer, and count as wrong: "
            f"{counts}. To see whether they would have reached it, ablate again with a higher "
            "--max-new-tokens."
        )
    lone = (row.task for row in rows if math.isnan(row.ci_low) and row.task in totals)
    if tasks := ", ".join(dict.fromkeys(lone)):
        yield f"There is no interval on {tasks}: {ONE_GROUP}"


def _mixed_sizes(rows: Sequence[AblationRow]) -> Iterator[str]:
    """In an older run, the rows of one task may rest on different trials."""
    sizes = defaultdict(set)
    for row in rows:
        # Kinds of probes and the pooled task only repeat what their own tasks say.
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


def _unpooled(rows: Sequence[AblationRow]) -> Iterator[str]:
    points = [(*parse_task(row.task), row.heads, row.k, row.mode) for row in rows]
    pooled = {point[1:] for point in points if point[0] == PARAMETRIC}
    asked = [point for point in points if point[0] in PARAMETRIC_TASKS]
    if lacking := sorted({point[1:] for point in asked} - pooled):
        sets = ", ".join(dict.fromkeys(f"{heads} at k = {k}" for _, heads, k, _ in lacking))
        tasks = ",".join(dict.fromkeys(point[0] for point in asked))
        yield f"There is no dissociation score for {sets}. Ablate them with --tasks {tasks}."


def _padded(run: Run) -> Iterator[str]:
    """Of sets that were stored before ties were broken at random."""
    sets = [each for each in run.ablated_heads() if each.tied is None]
    for name in run.detection.detectors:
        most = max((each.k for each in sets if each.heads == name), default=0)
        if most and (scored := len(run.scores(name)._scored(most))) < most:
            yield (
                f"Only {scored} heads have a {name} score above 0. Its larger sets are filled up "
                "with the first heads of the model."
            )


def head_warnings(sets: Sequence[AblatedHeads], follow: str | None) -> Iterator[str]:
    tested = {(each.heads, each.k): set(each.ablated) for each in sets}
    tied, crowded = defaultdict(list), dict[tuple[str, str], int]()
    for each in sorted(sets, key=lambda each: each.k):
        if each.tied:
            tied[each.heads].append(f"{each.tied} of {each.k}")
        followed = parse_ranking(each.heads).follows or follow or ""
        shared = tested.get((followed, each.k), set()) & {*each.ablated}
        if shared and parse_ranking(each.heads).control == "layer-random":
            crowded.setdefault((each.heads, followed), each.k)
    for name, counts in tied.items():
        yield f"{name} has ties at the cut, so heads were drawn at random: {', '.join(counts)}."
    for (name, followed), k in crowded.items():
        yield f"At k = {k}, {name} includes some of the top {followed} heads."
