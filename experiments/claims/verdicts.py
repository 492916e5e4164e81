"""Whether a comparison of two sets of ablated heads bears out a claim."""

from statistics import fmean

import numpy as np

from locos._report.findings import why_inconclusive
from locos._run.records import is_cut
from locos._stats import paired_mean

HOLDS, FAILS, UNTOLD = "holds", "does not hold", "cannot be told"
# Of accuracy. A claim also fails where a lead of this size is ruled out.
WORTHWHILE = 0.05


def judged(difference):
    """The claim is that the difference is below 0."""
    if difference.is_clear() and difference.value < 0:
        return HOLDS
    return FAILS if difference.is_clear() or difference.ci_low > -WORTHWHILE else UNTOLD


def hurts_more(results, task, first, second):
    """No verdict rests on a cut reply: it must stand if either side's would have come right."""
    if why_inconclusive(results, task):
        return UNTOLD
    own, other = (results.outputs(task, *each) for each in (first, second))
    groups = [draws[0].group for draws in own.values()]

    def marks(outputs, lenient):
        return [
            fmean(o.correct or (lenient and is_cut(o.ending)) for o in outputs[trial])
            for trial in own
        ]

    extremes = {
        judged(paired_mean(np.subtract(marks(own, side), marks(other, not side)), groups))
        for side in (True, False)
    }
    return extremes.pop() if len(extremes) == 1 else UNTOLD


def above_zero(row):
    return HOLDS if row.ci_low > 0 else FAILS if row.ci_high < WORTHWHILE else UNTOLD
