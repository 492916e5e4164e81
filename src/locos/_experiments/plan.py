"""--dry-run: the trials, tokens, memory and time of a job, without loading any weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from locos._ablation import Ablation
from locos._detectors import main_of
from locos._detectors.joint import Joint, round_sizes
from locos._errors import InputError, warn
from locos._experiments.compression import work
from locos._experiments.compression.prompts import Questions
from locos._experiments.compression.study import CompressionStudy
from locos._experiments.detect import CONTROL_TRIALS
from locos._experiments.head_sets import FOLLOWING
from locos._experiments.pilot import pilot_probes
from locos._experiments.roster import Roster
from locos._experiments.runner import condition_keys, means_key, reply_key
from locos._experiments.sources import ProbeSource, fit_further, further_sets
from locos._experiments.stages import AblationStage
from locos._experiments.workloads import Sweep, Workload
from locos._experiments.workspace import Workspace
from locos._model.cost import Cost
from locos._probes.probe import Probe
from locos._run.dissociation import base
from locos._run.journal import Journal
from locos._run.records import CONTROLS, FISHER, PROBES, RANDOM_CONTROLS
from locos._trials.encoding import Trial

# Generated probes come in a balanced order, so the first stand for all.
_SAMPLE = 128
# Guesses: the longest reply in a pack, and the share of the layers that a sweep has to run again
# for a set of heads. The heads of LOCOS lie late; so do the controls that follow it.
_SHORT_REPLY, _LONG_REPLY = 10, 300
# Some 30 rows, forward and backward, cost as much as this many steps of a reply.
_TOTAL_STEPS = 60
# A forward and a backward pass cost as much as this many forward ones.
_FISHER_PASSES = 3
_RERUN_LATE, _RERUN = 0.25, 0.7


@dataclass(frozen=True)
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
    """Collects a command's stages. Of a run that exists, it leaves out what is stored."""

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
        self._stages += self._detection(roster, source, "")
        for other in further_sets(source):
            self._stages += self._detection(roster, fit_further(other, encoder), f", {other.name}")
        ablations = [s.settings.template for s in sweeps] + [d.ablation for d in roster.joint]
        if any(ablation.needs_means for ablation in ablations):
            self._add_calibration("", source.calibration(encoder))
        for sweep in sweeps:
            shares = self._guessed_shares(sweep, source)
            for workload in sweep.workloads(source, replace(encoder, limit=None)):
                if workload.calibration and sweep.settings.template.needs_means:
                    own = workload.rules.encoder.encode_all(workload.calibration)
                    self._add_calibration(f", {workload.name}", own)
                own_shares = [1.0] if workload.is_control else [1.0, *shares]
                self._add_workload(workload, own_shares * len(workload.samplings))

    def add_ablation(self, stage: AblationStage) -> None:
        layers, calibrated = self._space.run.manifest.model.shape.layers, []
        stage.reuse_replies()
        for workload in stage.workloads:
            conditions, trials = stage.conditions(workload), stage.trials[workload.name]
            calibration = stage.calibration(workload, conditions)
            ablations = list(
                {a if a.heads else Ablation() for own in conditions.values() for a in own}
            )
            due = [
                ablation
                for sampling in workload.samplings
                for ablation in self._due(
                    ablations, calibration, [reply_key(t, workload.rules, sampling) for t in trials]
                )
            ]
            averaged = next((each for each in due if each.heads and each.needs_means), None)
            if averaged and (key := means_key(calibration, averaged)) not in calibrated:
                calibrated.append(key)
                if not self._space.journal.get_arrays(key):
                    self._add_calibration("", calibration)
            # One prefill is whole. Each further one starts at its first ablated layer, or later.
            shares = sorted(
                1 - min((h.layer for h in each.heads), default=0) / layers for each in due
            )
            if due:
                self._add_workload(workload, [1.0, *shares[:-1]])
            if due and stage.relay and base(workload.name) == PROBES:
                runs = 2 + stage.relay.draws
                self._stages.append(self._stage("attention", workload.probes, runs, runs, reply=1))

    def add_compression(self, study: CompressionStudy) -> None:
        settings, found, calibration = study.settings, self._space.found, study.prompts.calibration
        journal = self._space.journal if found else Journal()
        scores = work.stored_scores(journal, calibration, settings.sink, settings.recent)
        if scores is None and FISHER in study.given:
            self._add_questions("calibration", calibration, _FISHER_PASSES)
        keys = [*map(str, range(2 + len(study.given) * len(settings.budgets)))]
        if found:
            shape = found.manifest.model.shape
            # Until it is known, any order stands for the ranking.
            scores = np.zeros(sum(shape.kv_heads)) if scores is None else scores
            keys = [
                *map(
                    work.budget_key, {*study.budgets(shape, study.rankings(shape, scores)).values()}
                )
            ]
        for name, task in study.prompts.tasks.items():
            trials = work.trial_keys(task)
            if due := sum(not all(journal.get(trial + key) for trial in trials) for key in keys):
                self._add_questions(f"compression, {name}", task, due, runs=due)

    def _add_questions(self, name: str, questions: Questions, passes: int, runs: int = 1) -> None:
        """A context is read once, and a question with its reply in each of the passes."""
        trials, rules, _ = questions
        reply = rules.max_new_tokens if rules.stop == "never" else _SHORT_REPLY
        stage = self._stage(name, [trial.probe for trial in trials], reply=min(reply, _LONG_REPLY))
        rows = passes * sum(len(trial.tokens) - trial.context + reply for trial in trials)
        keys, cost = fmean(trial.context for trial in trials), self._cost
        seconds = rows * (cost.seconds_per_token + keys * cost.seconds_per_token_pair)
        self._stages.append(
            replace(
                stage,
                runs=runs,
                prompt_tokens=runs * stage.prompt_tokens,
                computed_tokens=stage.computed_tokens + rows,
                seconds=stage.seconds + seconds,
            )
        )

    def _due(
        self, asked: Sequence[Ablation], calibration: Sequence[Trial], keys: Sequence[str]
    ) -> list[Ablation]:
        stored, pairs = (
            self._space.journal.get,
            zip(asked, condition_keys(asked, calibration), strict=True),
        )
        return [each for each, condition in pairs if not all(stored(k + condition) for k in keys)]

    def _detection(self, roster: Roster, source: ProbeSource, suffix: str) -> Iterator[Stage]:
        encoder, settings = self._encoder, source.settings
        if designs := [design for own in source.designs_to_try for design in own]:
            tried = pilot_probes(source, encoder, designs[-1])
            yield self._stage(f"pilot{suffix}, at most", tried, len(designs), len(designs))
        probes = source.probes("detection", encoder, source.trial_count)
        name = "detection" + suffix + ", at most" * source.stops_early
        reply = _LONG_REPLY if settings.thinking else _SHORT_REPLY
        yield self._stage(name, probes, reply=1 if settings.forced else reply, keeps_trunk=True)
        for name, detector in roster.detectors.items():
            if isinstance(detector, Joint):
                rounds = len(round_sizes(self._cost.heads))
                yield self._stage(name + suffix, probes, rounds, rounds, reply=_TOTAL_STEPS)
            elif detector.readout == "total":
                yield self._stage(name + suffix, probes, prefills=0, reply=_TOTAL_STEPS)
            if detector.cost is not None:
                passes = detector.cost(self._cost.heads) * len(probes)
                alone = self._stage(name + suffix, probes[:1], prefills=passes)
                tokens = alone.prompt_tokens * len(probes)
                yield replace(alone, trials=len(probes), prompt_tokens=tokens)
        if not settings.forced and not suffix:
            yield self._stage("no-needle control", probes[:CONTROL_TRIALS], reply=reply)

    def _guessed_shares(self, sweep: Sweep, source: ProbeSource) -> list[float]:
        """For each set of heads, which are not yet known, the share of the layers to run again."""
        settings, heads, own = sweep.settings, self._cost.heads, source.settings
        if settings.k and max(settings.k) > heads:
            raise InputError(f"k = {max(settings.k)}, but the model has {heads} heads. Lower --k.")
        ks = len(settings.k or [k for k in settings.default_k if k <= heads]) or 1
        sets = ["", *(f"@{spec.partition('=')[0]}" for spec in own.also)]
        known = [*CONTROLS, *(name + at for name in own.detectors for at in sets)]
        late = (main_of(own.detectors), *FOLLOWING)
        return [
            _RERUN_LATE if name in late else _RERUN
            for name in settings.heads or [n for n in settings.default_heads if n in known]
            for _ in range(ks * (settings.draws if name in RANDOM_CONTROLS else 1))
        ]

    def _add_calibration(self, suffix: str, trials: Sequence[Trial]) -> None:
        self._stages.append(self._stage(f"calibration{suffix}", [t.probe for t in trials], reply=1))

    def _add_workload(self, workload: Workload, shares: Sequence[float]) -> None:
        rules, name = workload.rules, "control" if workload.is_control else "ablation"
        name += f", {workload.name}" * (workload.name != PROBES)
        reply = min(_LONG_REPLY if rules.stop == "never" else _SHORT_REPLY, rules.max_new_tokens)
        reply += _LONG_REPLY * rules.encoder.thinks
        self._stages.append(
            self._stage(name, workload.probes, len(shares), sum(shares), reply=reply)
        )

    def _stage(
        self,
        name: str,
        probes: Sequence[Probe],
        runs: int = 1,
        prefills: float = 1,
        *,
        reply: int = _SHORT_REPLY,
        keeps_trunk: bool = False,
    ) -> Stage:
        prompts = [self._encoder.encode(probe).tokens for probe in probes[:_SAMPLE]]
        scale = len(probes) / len(prompts)
        effort = self._cost.effort(prompts, reply, sweeps=not keeps_trunk)
        prefills = prefills if effort.reuses_layers else max(prefills, runs)
        return Stage(
            name=name,
            trials=len(probes),
            runs=runs,
            prompt_tokens=round(scale * runs * sum(map(len, prompts))),
            computed_tokens=round(scale * prefills * effort.tokens),
            seconds=scale * (prefills * effort.reading_seconds + runs * effort.answering_seconds),
            cache_bytes=effort.cache_bytes,
        )
