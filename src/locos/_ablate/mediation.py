"""A mediation test: do the jointly chosen heads lead LOCOS's heads to the needle?

If so, ablating the first takes the second's attention off the needle, and ablating other heads of
the same layers does not.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from locos._ablate.head_sets import HeadPlan
from locos._detect.detector_list import DetectorList
from locos._detect.scoring import Scorer
from locos._detectors import Detector, is_joint
from locos._detectors.detector import mean, total
from locos._heads import as_head
from locos._names import Ablation
from locos._run.records import Estimate, Mediation
from locos._run.runner import Runner, condition_keys
from locos._run.scores import Scores
from locos._stats import mean_interval
from locos._text.encoding import Trial
from locos._text.replies import ReplyRules

# The ranking whose top heads are observed, how many of them, and about how many are ablated.
_WRITERS, _WATCHED, _ABLATED = "locos", 10, 5
_ON_NEEDLE = Detector(lambda view: mean(total(view.alpha, view.needle), view.answer), "on-needle")


def mediation_plan(
    asked: HeadPlan, template: Ablation, earlier: Mediation | None
) -> HeadPlan | None:
    """The heads to ablate, if the command compares a joint ranking with LOCOS's."""
    joint = [*filter(is_joint, asked.names)]
    ks = [k for k in asked.ks if k]
    if not (joint and ks and _WRITERS in asked.names and template.scope == "all"):
        return None
    k = min(ks, key=lambda k: abs(k - _ABLATED))
    draws = max(asked.draws, earlier.draws if earlier else 0)
    return replace(asked, names=[joint[0], "layer-random"], ks=[k], draws=draws, reference=joint[0])


def measure_mediation(
    runner: Runner,
    plan: HeadPlan,
    scores: Callable[[str], Scores],
    trials: Sequence[Trial],
    rules: ReplyRules,
    template: Ablation,
    calibration: Sequence[Trial],
    seed: int,
) -> Mediation | None:
    """None if every head that could be watched is ablated in some condition."""
    sets = [[*map(as_head, each.ablated)] for each in plan.sets(scores)]
    watched = [h for h in scores(_WRITERS)._scored(_WATCHED) if not any(h in own for own in sets)]
    if not watched:
        return None
    columns, engine = [plan.shape.heads.index(head) for head in watched], runner.engine
    groups = [trial.probe.group for trial in trials]
    means = runner.means(calibration, template) if template.needs_means else None

    def on_needle(ablation: Ablation) -> np.ndarray:
        (condition,), name = condition_keys([ablation], calibration), _ON_NEEDLE.name
        detector_list = DetectorList({name: _ON_NEEDLE}, own={name: f"{name}-{condition}"})
        scorer = Scorer(
            runner, detector_list, runner.with_eos(rules), forced=True, label="Watching"
        )
        with engine.ablating(ablation, means):
            return np.array([each.scores[name][columns].mean() for each in scorer.score(trials)])

    def estimate(values: np.ndarray) -> Estimate:
        return Estimate.of(mean_interval(values, groups, seed), len(trials))

    intact, chosen, *draws = (on_needle(replace(template, heads=tuple(h))) for h in ([], *sets))
    matched = np.mean(draws, axis=0)
    return Mediation(
        heads=plan.reference,
        k=plan.ks[0],
        mode=template.label,
        draws=len(draws),
        watched=[*map(str, watched)],
        intact=estimate(intact),
        ablated=estimate(chosen),
        matched=estimate(matched),
        difference=estimate(chosen - matched),
    )
