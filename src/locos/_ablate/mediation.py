"""The mediation test: do the jointly chosen heads lead LOCOS's heads to the needle?

If they do, ablating them takes the attention of LOCOS's heads off the needle, and ablating other
heads of the same layers does not.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from locos._ablate.head_sets import HeadPlan, heads_in
from locos._detect.detector_list import DetectorList
from locos._detect.scoring import Scorer
from locos._detectors import Detector, is_joint
from locos._detectors.detector import mean, total
from locos._heads import Head
from locos._names import Ablation
from locos._run.folder import Run
from locos._run.records import Estimate, Mediation
from locos._run.runner import Runner, condition_keys
from locos._stats import mean_interval
from locos._text.encoding import Trial
from locos._text.replies import ReplyRules

# How many of LOCOS's top heads are observed, and the k that is preferred for the joint heads.
_OBSERVED, _PREFERRED_K = 10, 5
_ON_NEEDLE = Detector(lambda view: mean(total(view.alpha, view.needle), view.answer), "on-needle")


class MediationTest(NamedTuple):
    # The joint ranking's top k, followed by each draw of its layer-matched control.
    plan: HeadPlan
    # The name of LOCOS's ranking.
    observed: str
    template: Ablation

    @classmethod
    def of(
        cls, run: Run, plan: HeadPlan, template: Ablation, found_by: Mapping[str, str]
    ) -> "MediationTest | None":
        """The test, if ``plan`` has both rankings."""
        joint = plan.rankings_by(is_joint, found_by)
        observed = plan.rankings_by(lambda detector: detector == "locos", found_by)
        # The test forces the gold answer straight after the prompt, which rules out thinking.
        if (
            not (joint and observed and any(plan.ks))
            or template.scope != "all"
            or run.settings.thinking
        ):
            return None
        k = cls.k_among(plan.ks)
        earlier = run.manifest.relay
        draws = max(plan.draws, earlier.draws if earlier else 0)
        names = [joint[0], "layer-random"]
        plan = replace(plan, names=names, ks=[k], draws=draws, reference=joint[0])
        return cls(plan, observed[0], template)

    @staticmethod
    def k_among(ks: Sequence[int]) -> int:
        return min(filter(None, ks), key=lambda k: abs(k - _PREFERRED_K))

    def measure(
        self,
        runner: Runner,
        run: Run,
        trials: Sequence[Trial],
        rules: ReplyRules,
        calibration: Sequence[Trial],
    ) -> Mediation | None:
        """None if each of LOCOS's top heads is itself ablated in some condition."""
        plan, template = self.plan, self.template
        sets = [heads_in(each) for each in plan.sets(run.scores)]
        top = run.scores(self.observed)._scored(_OBSERVED)
        observed = [head for head in top if not any(head in heads for heads in sets)]
        if not observed:
            return None
        columns = [plan.shape.heads.index(head) for head in observed]
        groups = [trial.probe.group for trial in trials]
        means = runner.means(calibration, template) if template.needs_means else None

        def on_needle(heads: tuple[Head, ...]) -> np.ndarray:
            """By trial, the observed heads' mean attention on the needle, with these ablated."""
            ablation, name = replace(template, heads=heads), _ON_NEEDLE.name
            # The detector's hash names the ablation, which keeps the stored scores apart.
            (condition,) = condition_keys([ablation], calibration)
            detectors = DetectorList({name: _ON_NEEDLE}, own={name: f"{name}-{condition}"})
            scorer = Scorer(
                runner, detectors, runner.with_eos(rules), forced=True, label="Watching"
            )
            with runner.engine.ablating(ablation, means):
                scored = scorer.score(trials)
                return np.array([each.scores[name][columns].mean() for each in scored])

        def estimate(values: np.ndarray) -> Estimate:
            return Estimate.of(mean_interval(values, groups, run.manifest.seed), len(trials))

        intact, ablated, *draws = map(on_needle, [(), *sets])
        matched = np.mean(draws, axis=0)
        return Mediation(
            heads=plan.reference,
            k=plan.ks[0],
            mode=template.label,
            draws=len(draws),
            watched=list(map(str, observed)),
            intact=estimate(intact),
            ablated=estimate(ablated),
            matched=estimate(matched),
            difference=estimate(ablated - matched),
        )
