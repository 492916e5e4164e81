"""python -m experiments.claims.null [RUNS]

How often a claim holds by luck. In each simulated run, every set of heads does the same damage to
every task, so that no claim is true. The verdicts are those of `locos report`.
"""

import sys
from collections import defaultdict
from itertools import product

import numpy as np

from locos._report.claims import Conclusion
from locos._report.findings import HOLDS
from locos._report.results import RunReport
from locos._run.analysis import parametric_rows
from locos._run.folder import Run
from locos._run.records import (
    AblationOutput,
    AblationRow,
    Condition,
    Detection,
    Manifest,
    ModelInfo,
)
from locos._run.scores import Scores
from locos._stats import proportion_interval

# With 240 heads, claims are judged at k = 10.
MODEL = ModelInfo(
    name="simulated",
    architecture="",
    dtype="float32",
    device="cpu",
    weights_hash="",
    template_hash="",
    query_heads=(8,) * 30,
    kv_heads=(8,) * 30,
)
DETECTORS = ["locos", "attention", "wu"]
TASKS = {
    "probes": (*DETECTORS, "bottom", "random"),
    "cities": ("locos", "wu", "random"),
    "musique": ("locos", "random"),
}


def made_up_run(replies):
    """A run in memory. Each reply is a dict with some of the fields of AblationOutput."""
    detection = Detection(detectors=DETECTORS, trials=0, passed=0, forced=False)
    about = {"seed": 0, "settings": {}, "data_hash": "", "versions": {}}
    run, zeros = Run(None, Manifest(model=MODEL, detection=detection, **about)), np.zeros(240)
    for name in DETECTORS:
        run.save_scores(Scores(name, MODEL.shape, zeros, zeros, zeros, 0), np.empty(0))
    blank = dict.fromkeys(("kind", "evidence", "answer", "output"), "") | {"gold_logprob": None}
    outputs = [
        AblationOutput(**blank | {"group": reply["id"], "rouge_l": reply["correct"]} | reply)
        for reply in replies
    ]
    points, rows = defaultdict(list), []
    for output in outputs:
        points[output.task, Condition(output.heads, output.k, output.mode)].append(output)
    for point, own in points.items():
        interval = proportion_interval([o.correct for o in own], [o.group for o in own])
        rows.append(AblationRow.of(*point, "accuracy", interval, len(own)))
    run.save_ablation(rows + parametric_rows(outputs, 0), outputs)
    return run


def null_replies(rng):
    """Facts differ in difficulty, and also in which heads they happen to need."""
    facts, repeats = rng.choice([16, 32, 60]), rng.choice([1, 3])
    kept = rng.choice([1, 0.9, 0.6])
    for task, rankings in TASKS.items():
        ease = rng.beta(3, 1, facts)
        sets = [("none", 0, "none"), *product(rankings, (10, 50), ["query-mean"])]
        for heads, k, mode in sets:
            chance = ease * (kept if k else 1)
            luck = rng.random((facts, 1))
            draws = np.where(rng.random((facts, repeats)) < 0.5, luck, rng.random((facts, repeats)))
            for (fact, repeat), right in np.ndenumerate(draws < chance[:, None]):
                trial = {"id": f"{fact}-{repeat}", "group": str(fact), "correct": bool(right)}
                yield {"task": task, "heads": heads, "k": k, "mode": mode, **trial}


def share_that_holds(runs):
    """How many claims hold, and of how many."""
    made = (made_up_run(null_replies(np.random.default_rng(seed))) for seed in range(runs))
    verdicts = [c.verdict for run in made for c in Conclusion(RunReport("", run), "RUN").claims]
    return verdicts.count(HOLDS), len(verdicts)


if __name__ == "__main__":
    held, judged = share_that_holds(int(sys.argv[1]) if sys.argv[1:] else 200)
    print(f"{held} of {judged} claims hold: {held / judged:.1%}")
