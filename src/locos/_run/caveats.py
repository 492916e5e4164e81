"""What a reader must know before comparing a run's ablation results."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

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
    AblatedHeads,
    AblationOutput,
    AblationRow,
    Overlap,
    is_cut,
)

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
