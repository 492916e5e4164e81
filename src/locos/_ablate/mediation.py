"""The tests of which heads lead others to the needle, as an ablation of the probes runs them.

Paths blind one head at a time. The mediation test ablates a joint ranking's top heads together: if
they lead LOCOS's heads to the needle, that takes those heads' attention off it, and ablating other
heads of the same layers does not. Both are measured by ``watch`` (_detect/paths.py).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from locos._ablate.head_sets import HeadPlan, heads_in
from locos._detect.paths import watch
from locos._detectors import is_joint
from locos._names import CONTROLS, Ablation, Scope
from locos._options import AblateSettings
from locos._run.folder import Run
from locos._run.records import Estimate, Mediation
from locos._run.runner import Runner
from locos._stats import mean_interval
from locos._text.encoding import Trial
from locos._text.replies import ReplyRules

# How many of LOCOS's top heads are observed, and the k that is preferred for the joint heads.
_OBSERVED, _PREFERRED_K = 10, 5
# By default, paths are measured from about this share of the heads, up to this many.
_SENDER_SHARE, _MOST_SENDERS = 0.05, 24


def senders_plan(
    plan: HeadPlan, settings: AblateSettings, earlier: Sequence[str] = ()
) -> HeadPlan | None:
    """The one set of heads whose paths are to be measured, if any.

    ``earlier`` has the ranking of each sender that the run has. By default it keeps them all.
    """
    ranking = next((name for name in plan.names if name not in CONTROLS), None)
    count, ks = settings.paths, [k for k in plan.ks if k]
    if count is None and settings.template.blinds and ks:
        share = _SENDER_SHARE * len(plan.shape.heads)
        count = min(min(ks, key=lambda k: abs(k - share)), _MOST_SENDERS)
        count = max(count, earlier.count(ranking))
    if not (ranking and count):
        return None
    return replace(plan, names=[ranking], ks=[count], has_floor=False)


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
        if not (joint and observed and any(plan.ks)) or template.blinds or run.settings.thinking:
            return None
        k = min(filter(None, plan.ks), key=lambda k: abs(k - _PREFERRED_K))
        earlier = run.manifest.relay
        draws = max(plan.draws, earlier.draws if earlier else 0)
        names = [joint[0], "layer-random"]
        plan = replace(plan, names=names, ks=[k], draws=draws, reference=joint[0])
        scope: Scope = "all" if template.scope == "all" else "question"
        return cls(plan, observed[0], replace(template, scope=scope))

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
        ablations = [replace(template, heads=heads) for heads in sets]
        look = partial(watch, runner, trials, rules, calibration=calibration, forced=True)
        if template.scope == "all":
            parts = [look([], throughout=each) for each in (template, *ablations)]
        else:
            parts = [look(ablations)]
        attention = np.concatenate([part.attention for part in parts if part], axis=1)

        def estimate(values: np.ndarray) -> Estimate:
            return Estimate.of(mean_interval(values, groups, run.manifest.seed), len(trials))

        intact, ablated, *draws = attention[..., columns].mean(-1).T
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
