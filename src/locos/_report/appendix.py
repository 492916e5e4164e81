"""Whether LOCOS agrees with causal scores, and which needle tokens its heads draw on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from locos._report.subjects import Subject
from locos._report.tables import Analysis, Table
from locos._report.words import estimate, number
from locos._run.records import Estimate, TrialRecord
from locos._stats import best_first, rank_correlations, resampled_means, top_set

NEEDLE_PHI, ANSWER_PHI = "needle-phi", "answer-phi"
_SIZES = (10, 20, 50)
_PAIRS = (("locos", "patching"), ("locos", "atp"), ("atp", "patching"))


def agreement(subject: Subject) -> Analysis | None:
    total = len(subject.run.manifest.model.shape.heads)
    sizes = [k for k in _SIZES if k < total]
    rows, cells = [], []
    for first, second in (pair for pair in _PAIRS if set(pair) <= subject.scores.keys()):
        x, y = subject.scores[first].values, subject.scores[second].values
        correlations = dict(zip(("spearman", "kendall"), rank_correlations(x, y), strict=True))
        row: dict[str, Any] = {"first": first, "second": second, "heads": total, **correlations}
        line = [f"{first} and {second}"]
        line += ["" if r is None else number(r, "correlation") for r in correlations.values()]
        for k in sizes:
            a, b = top_set(x, k), top_set(y, k)
            shared, chance = len(a & b), len(a) * len(b) / total
            row |= {f"shared_{k}": shared, f"chance_{k}": chance}
            line.append(f"{shared} ({chance:.1f})")
        rows.append(row)
        cells.append(line)
    if not rows:
        return None
    return Analysis(
        "causal-agreement",
        "Agreement with activation patching",
        f"Rank correlations over all {total:,} heads, and top heads shared (expected by chance).",
        Table(["detectors", "Spearman", "Kendall", *(f"top {k}" for k in sizes)], cells),
        rows,
    )


def non_literal_share(subject: Subject, trials: Sequence[TrialRecord]) -> Analysis | None:
    """1 - answer / needle, with both summed over the top LOCOS heads and over the trials."""
    run = subject.run
    if not {"locos", NEEDLE_PHI, ANSWER_PHI} <= set(run.detection.detectors):
        return None
    order = best_first(subject.scores["locos"].values)
    sizes = [k for k in _SIZES if k < len(order)] or [len(order)]
    # [trials, sizes, answer or needle]
    totals = np.stack(
        [
            run.trial_scores(name)[:, order[: sizes[-1]]].cumsum(axis=1, dtype=float)
            for name in (ANSWER_PHI, NEEDLE_PHI)
        ],
        axis=-1,
    )[:, [k - 1 for k in sizes]]
    groups = np.array([trial.group for trial in trials if trial.passed])
    counted = np.isfinite(totals).all(axis=(1, 2))
    if len(groups) != len(totals) or not counted.any():
        return None
    means = totals[counted].mean(axis=0)
    resampled = resampled_means(totals[counted], groups[counted].tolist(), run.manifest.seed)
    rows, cells = [], []
    for k, (answer, needle), draws in zip(sizes, means, resampled.swapaxes(0, 1), strict=True):
        share = None
        # A share of a total that may be 0 or less has no meaning.
        if (draws[:, 1] > 0).all():
            low, high = np.percentile(1 - draws[:, 0] / draws[:, 1], [2.5, 97.5])
            share = Estimate(value=1 - answer / needle, ci_low=low, ci_high=high, n=counted.sum())
        row = {"k": k, "needle_phi": float(needle), "answer_phi": float(answer)}
        rows.append(row | (share.model_dump() if share else dict.fromkeys(Estimate.model_fields)))
        cells.append([str(k), f"{needle:#.3g}", f"{answer:#.3g}", estimate(share) or "undefined"])
    return Analysis(
        "non-literal-share",
        "What the top locos heads draw from the needle",
        "Heads that only copy the answer would have a share near 0%. Contributions are signed, so "
        "it can lie outside 0 to 100%.",
        Table(["top heads", "whole needle", "answer tokens", "share from other tokens"], cells, 0),
        rows,
    )
