"""What a reader must know before comparing a run's ablation results."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from locos._experiments.detected import ONE_GROUP
from locos._run.folder import Run
from locos._run.records import (
    NO_NEEDLE,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
    AblationOutput,
    AblationRow,
    is_cut,
)
from locos._stats import best_first

OVERLAP = (
    "Nothing was held out: heads were ablated on the facts that found them, which overstates "
    "their effect."
)


def ablation_warnings(run: Run, *, holds_out: bool) -> list[str]:
    rows = run.ablation()
    overlaps = not holds_out and any(row.task.partition("+")[0] == PROBES for row in rows)
    return [
        *[OVERLAP] * overlaps,
        *reply_warnings(rows, run.ablation_outputs()),
        *_mixed_sizes(rows),
        *_unpooled(rows),
        *_padded(run),
        *_crowded(run),
    ]


def reply_warnings(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput]) -> Iterator[str]:
    graded = [line for line in outputs if line.task.partition("+")[0] not in (TEXT, NO_NEEDLE)]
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
    """Only format 1 let the rows of one task rest on different trials."""
    sizes = defaultdict(set)
    for row in rows:
        # Kinds of probes and the pooled task only repeat what their own tasks say.
        derived = row.task == PARAMETRIC or row.task.startswith(f"{PROBES}:")
        if row.metric in ("accuracy", "loss") and not derived:
            sizes[row.task].add(row.n)
    for task, found in sizes.items():
        if len(found) > 1:
            yield (
                f"The rows of {task} come from different numbers of trials "
                f"({', '.join(map(str, sorted(found)))}). To compare them, ablate that task again."
            )


def _unpooled(rows: Sequence[AblationRow]) -> Iterator[str]:
    pooled = {(row.heads, row.k, row.mode) for row in rows if row.task == PARAMETRIC}
    asked = {(row.heads, row.k, row.mode) for row in rows if row.task in PARAMETRIC_TASKS}
    if lacking := sorted(asked - pooled):
        sets = ", ".join(dict.fromkeys(f"{heads} at k = {k}" for heads, k, _ in lacking))
        tasks = ",".join(dict.fromkeys(row.task for row in rows if row.task in PARAMETRIC_TASKS))
        yield f"There is no dissociation score for {sets}. Ablate them with --tasks {tasks}."


def _padded(run: Run) -> Iterator[str]:
    sets = run.ablated_heads()
    for name in run.detection.detectors:
        if most := max((each.k for each in sets if each.heads == name), default=0):
            values = run.scores(name).values
            if (values[best_first(values)[:most]] == 0).sum() > 1:
                yield (
                    f"Only {(values > 0).sum()} heads have a {name} score above 0. Its larger sets "
                    "are filled up with the first heads of the model."
                )


def _crowded(run: Run) -> Iterator[str]:
    if (reference := run.manifest.controls_follow) is None:
        return
    scores = run.scores(reference)
    ranked = [str(scores.heads[index]) for index in best_first(scores.values)]
    ks = [
        each.k
        for each in run.ablated_heads()
        if each.heads == "layer-random" and set(each.ablated) & set(ranked[: each.k])
    ]
    if ks:
        yield (
            f"From k = {min(ks)}, layer-random includes some of the top {reference} heads: their "
            "layers have too few others."
        )
