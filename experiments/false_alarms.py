"""How often does `locos compare` say `damaged` of a model that is different but just as good?

python experiments/false_alarms.py [COMPARISONS]
"""

import sys
from collections import Counter

import numpy as np

from locos._options import MAX_DROP
from locos._report.regression import Outcome, judge

# Trials, facts and lengths.
DESIGNS = {"one length": (124, 110, 1), "three lengths": (312, 160, 3), "few facts": (240, 12, 5)}
_PER_CONTEXT = 4


def simulated(rng, trials, facts, lengths, damage=0.0):
    """Two models' outcomes, each with its own luck on every fact, context and trial.

    ``damage`` lowers the second model's log-odds at the longest length.
    """
    fact, context = rng.permutation(trials) % facts, np.arange(trials) // _PER_CONTEXT
    length = 1000 * (1 + context % lengths)
    ease = rng.normal(0.5, 2, facts)[fact] + rng.normal(0, 1, trials)

    def model(shift):
        luck = rng.normal(0, 0.5, facts)[fact] + rng.normal(0, 0.5, trials)[context]
        odds = ease + luck + rng.normal(0, 1, trials) - shift * (length == length.max())
        columns = map(str, fact), length.tolist(), (odds > 0) * 1.0, -np.logaddexp(0, -odds)
        return map(Outcome, *columns)

    return list(zip(model(0), model(damage), strict=True))


def verdicts(design, comparisons, damage=0.0):
    rng = np.random.default_rng(0)
    draws = (simulated(rng, *DESIGNS[design], damage) for _ in range(comparisons))
    return Counter(judge(pairs, MAX_DROP) for pairs in draws)


if __name__ == "__main__":
    n = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name in DESIGNS:
        damaged = sum(k for (verdict, _), k in verdicts(name, n).items() if verdict == "damaged")
        print(f"{name}: {damaged} of {n} damaged", flush=True)
