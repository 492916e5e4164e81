"""--dry-run: the trials, tokens, memory and time of a job, without loading any weights."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from locos._detectors import main_of
from locos._detectors.joint import Joint, round_sizes
from locos._errors import warn
from locos._experiments.ablate import ablation_jobs
from locos._experiments.compression.prompts import Questions
from locos._experiments.compression.study import CompressionStudy, budget_job, fisher_job
from locos._experiments.detect import CONTROL_TRIALS
from locos._experiments.head_sets import FOLLOWING, HeadPlan
from locos._experiments.pilot import pilot_probes
from locos._experiments.roster import Roster
from locos._experiments.runner import means_key
from locos._experiments.sources import ProbeSource, fit_further, further_sets
from locos._experiments.stages import AblationStage
from locos._experiments.workloads import Sweep, Workload
from locos._experiments.workspace import Workspace
from locos._model.cost import Cost
from locos._names import CONTROLS, PROBES, parse_task
from locos._probes.probe import Probe
from locos._run.journal import Journal
from locos._run.records import FISHER
from locos._trials.encoding import Trial

# Generated probes come in a balanced order, so only this many are tokenised, and stand for all.
_SAMPLE = 128
# The rest are guesses at what depends on results. The longest reply in a batch:
_SHORT_REPLY, _LONG_REPLY = 10, 300
# The share of the layers that a sweep recomputes for a set of heads that is not yet known. The
# heads of LOCOS lie in late layers, and so do the controls that follow its ranking.
_RERUN_LATE, _RERUN = 0.25, 0.7
# Some 30 positions, forward and backward, cost as much as this many decoding steps.
_GRADIENT_STEPS = 60
# A forward and a backward pass cost as much as this many forward ones.
_FISHER_PASSES = 3


@dataclass
class Stage:
    name: str
    trials: int
    # How often each trial is answered: once for each set of heads and each sampling seed.
    runs: int
    prompt_tokens: int
    # What is left to compute once prefixes and layers are shared.
    computed_tokens: int
    seconds: float
    cache_bytes: int


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    weight_bytes: int
    cache_bytes: int


class Planner:
    """Prices a command's jobs, less what the run has stored.

    The jobs of a study depend on its pilot and its scores, so those are estimated from the probes.
    """

    def __init__(self, space: Workspace, *, thinks: bool) -> None:
        self._space, self._cost = space, Cost.of(space.model)
        self._encoder, self._stages = space.encoder(thinks=thinks), list[Stage]()

    def plan(self) -> Plan:
        cache = max((stage.cache_bytes for stage in self._stages), default=0)
        return Plan(self._stages, self._cost.weight_bytes, cache)

    def add_study(self, roster: Roster, source: ProbeSource, sweeps: Sequence[Sweep]) -> None:
        encoder, settings = self._encoder, source.settings
        if max(settings.ablation_lengths, default=0) > (encoder.limit or float("inf")):
            warn(
                f"The run itself will be refused: the model's context has {encoder.limit} tokens. "
                "Lower --ablation-lengths."
            )
        fitted = source.changed(ablation_lengths=()).fitted(encoder)
        source = fitted.changed(ablation_lengths=settings.ablation_lengths)
        self._add_detection(roster, source, "")
        for other in further_sets(source):
            self._add_detection(roster, fit_further(other, encoder), f", {other.name}")
        ablations = [s.settings.template for s in sweeps] + [d.ablation for d in roster.joint]
        if any(ablation.needs_means for ablation in ablations):
            self._add("calibration", source.calibration(encoder), reply=1)
        for sweep in sweeps:
            shares = self._guessed_shares(sweep, source)
            for workload in sweep.workloads(source, replace(encoder, limit=None)):
                if workload.calibration and sweep.settings.template.needs_means:
                    self._add(f"calibration, {workload.name}", workload.calibration, reply=1)
                own = [1.0] if workload.is_control else [1.0, *shares]
                self._add_workload(workload, workload.probes, own * len(workload.samplings))

    def add_ablation(self, stage: AblationStage) -> None:
        journal, layers = self._space.journal, self._space.run.manifest.model.shape.layers
        stage.reuse_replies()
        for workload in stage.workloads:
            conditions, trials = stage.conditions(workload), stage.trials[workload.name]
            calibration, shares, due = stage.calibration(workload, conditions), [], set[int]()
            for job, *_ in ablation_jobs(workload, trials, conditions, calibration):
                missing = job.missing(journal)
                averaged = job.mean_ablation(missing)
                if averaged and journal.get_arrays(key := means_key(calibration, averaged)) is None:
                    self._add("calibration", calibration, reply=1)
                    # So that they are priced once. A dry run's journal writes nothing to disk.
                    journal.put_arrays(key, {})
                # A sweep's first prefill is whole. Each further one starts at its lowest head.
                ablated = (dict(job.conditions)[condition].heads for condition in missing)
                lowest = sorted(min((h.layer for h in heads), default=0) for heads in ablated)
                shares += [1.0] * bool(lowest) + [1 - layer / layers for layer in lowest[1:]]
                due.update(*missing.values())
            if due:
                self._add_workload(workload, [trials[i] for i in sorted(due)], shares)
            if due and stage.relay and parse_task(workload.name).base == PROBES:
                self._add("attention", trials, 2 + stage.relay.draws, reply=1)

    def add_compression(self, study: CompressionStudy) -> None:
        found, calibration = self._space.found, study.prompts.calibration
        journal = self._space.journal if found else Journal()
        shape = found.manifest.model.shape if found else self._cost.shape
        job, heads = fisher_job(calibration, study.settings), shape.kv.heads
        # Any order stands in for a ranking that is not known yet.
        scores = np.zeros(len(heads))
        if not (missing := job.missing(journal)):
            scores = np.mean([journal.get(key) for key in job.keys], axis=0)
        elif FISHER in study.given:
            self._add_questions("calibration", calibration, missing, _FISHER_PASSES)
        rankings = {
            name: ranked or random.Random(name).sample(heads, len(heads))
            for name, ranked in study.rankings(shape, scores).items()
        }
        budgets = [*study.budgets(shape, rankings).values()]
        for name, task in study.prompts.tasks.items():
            if missing := budget_job([task], budgets).missing(journal):
                self._add_questions(f"compression, {name}", task, missing, len(missing))

    def _add_questions(
        self, name: str, task: Questions, missing: Mapping[str, set[int]], passes: int
    ) -> None:
        """A context is read once, and a question with its reply in each of the passes."""
        trials = [task.trials[i] for i in sorted(set[int]().union(*missing.values()))]
        reply = task.rules.max_new_tokens if task.rules.stop == "never" else _SHORT_REPLY
        stage, cost = self._add(name, trials, reply=min(reply, _LONG_REPLY)), self._cost
        tokens = passes * sum(len(trial.tokens) - trial.context + reply for trial in trials)
        context = fmean(trial.context for trial in trials)
        stage.runs *= len(missing)
        stage.prompt_tokens *= len(missing)
        stage.computed_tokens += tokens
        stage.seconds += tokens * (cost.seconds_per_token + context * cost.seconds_per_token_pair)

    def _add_detection(self, roster: Roster, source: ProbeSource, suffix: str) -> None:
        encoder, settings, heads = self._encoder, source.settings, len(self._cost.shape.heads)
        if designs := [design for own in source.designs_to_try for design in own]:
            tried = pilot_probes(source, encoder, designs[-1])
            self._add(f"pilot{suffix}, at most", tried, len(designs))
        probes = source.probes("detection", encoder, source.trial_count)
        name = "detection" + suffix + ", at most" * source.stops_early
        reply = _LONG_REPLY if settings.thinking else _SHORT_REPLY
        self._add(name, probes, reply=1 if settings.forced else reply, keeps_prefixes=True)
        for name, detector in roster.detectors.items():
            if isinstance(detector, Joint):
                self._add(name + suffix, probes, len(round_sizes(heads)), reply=_GRADIENT_STEPS)
            elif detector.readout == "total":
                self._add(name + suffix, probes, prefills=0, reply=_GRADIENT_STEPS)
            if detector.cost is not None:
                # It shares nothing between trials, so the first is priced for all.
                passes = detector.cost(heads) * len(probes)
                stage = self._add(name + suffix, probes[:1], prefills=passes)
                stage.trials, stage.prompt_tokens = len(probes), stage.prompt_tokens * len(probes)
        if not settings.forced and not suffix:
            self._add("no-needle control", probes[:CONTROL_TRIALS], reply=reply)

    def _guessed_shares(self, sweep: Sweep, source: ProbeSource) -> list[float]:
        """For each set of heads, which are not yet known, the share of the layers to recompute."""
        own = source.settings
        sets = ["", *(f"@{spec.partition('=')[0]}" for spec in own.also)]
        rankings = [name + at for at in sets for name in own.detectors]
        rankings += [name for name in sweep.settings.heads or () if name not in CONTROLS]
        plan = HeadPlan.of(sweep.settings, self._cost.shape, rankings, {})
        late = (main_of(own.detectors), *FOLLOWING)
        return [_RERUN_LATE if name in late else _RERUN for name, _, _ in plan.set_names()]

    def _add_workload(
        self, workload: Workload, prompts: Sequence[Probe | Trial], shares: Sequence[float]
    ) -> None:
        rules, name = workload.rules, "control" if workload.is_control else "ablation"
        name += f", {workload.name}" * (workload.name != PROBES)
        reply = min(_LONG_REPLY if rules.stop == "never" else _SHORT_REPLY, rules.max_new_tokens)
        reply += _LONG_REPLY * rules.encoder.thinks
        self._add(name, prompts, len(shares), sum(shares), reply=reply)

    def _add(
        self,
        name: str,
        prompts: Sequence[Probe | Trial],
        runs: int = 1,
        prefills: float | None = None,
        *,
        reply: int = _SHORT_REPLY,
        keeps_prefixes: bool = False,
    ) -> Stage:
        """Each prompt is answered ``runs`` times. If layers are shared, ``prefills`` is less."""
        sample = [p if isinstance(p, Trial) else self._encoder.encode(p) for p in prompts[:_SAMPLE]]
        tokens, scale = [trial.tokens for trial in sample], len(prompts) / len(sample)
        effort = self._cost.effort(tokens, reply, sweeps=not keeps_prefixes)
        prefills = runs if prefills is None else prefills
        prefills = prefills if effort.reuses_layers else max(prefills, runs)
        stage = Stage(
            name=name,
            trials=len(prompts),
            runs=runs,
            prompt_tokens=round(scale * runs * sum(map(len, tokens))),
            computed_tokens=round(scale * prefills * effort.tokens),
            seconds=scale * (prefills * effort.reading_seconds + runs * effort.answering_seconds),
            cache_bytes=effort.cache_bytes,
        )
        self._stages.append(stage)
        return stage
