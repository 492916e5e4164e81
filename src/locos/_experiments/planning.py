"""--dry-run: the trials, tokens, memory and time of a job, without loading any weights."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from locos._detector_names import TOTAL
from locos._errors import InputError
from locos._experiments import pilot
from locos._experiments.detection import CONTROL_TRIALS
from locos._experiments.material import Material
from locos._experiments.other_sets import fitted
from locos._experiments.task_sources import Sweep
from locos._experiments.workloads import workloads
from locos._model.checks import context_limit
from locos._model.cost import Cost
from locos._model.loading import Source
from locos._probes.builtin import Design
from locos._probes.probe import Probe
from locos._run.records import PROBES, RANDOM_CONTROLS
from locos._settings import DetectSettings
from locos._trials.encoding import Encoder
from locos._trials.packing import pack, unique_tokens
from locos._trials.replies import ReplyRules

# Generated probes come in a balanced order, so the first stand for all.
_SAMPLE = 128
# Guesses: the longest reply in a pack, and the share of the layers that a sweep has to run again
# for a set of heads. The heads of LOCOS lie late; so do the controls that follow it.
_SHORT_REPLY, _LONG_REPLY = 10, 300
# Some 30 rows, forward and backward, cost as much as this many steps of a reply.
_TOTAL_STEPS = 60
_LATE, _RERUN_LATE, _RERUN = ("locos", "bottom", "layer-random"), 0.25, 0.7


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


def plan(source: Source, settings: DetectSettings, sweeps: Sequence[Sweep]) -> Plan:
    material, cost = Material.read(settings), Cost.of(source)
    limit, tokenizer = context_limit(source.config()), source.tokenizer()
    if limit and max(settings.ablation_lengths, default=0) > limit:
        warnings.warn(
            f"The run itself will be refused: the model's context has {limit} tokens. Lower "
            "--ablation-lengths.",
            stacklevel=2,
        )
    encoder = Encoder(tokenizer, thinks=settings.thinking, limit=limit)
    planner = _Planner(cost, Encoder(tokenizer, thinks=settings.thinking))
    stages = list(planner.detection(material, encoder, ""))
    for other in material.read_others():
        stages += planner.detection(fitted(other, limit), encoder, f", {other.name}")
    if any(sweep.settings.template.needs_means for sweep in sweeps):
        prompts = material.calibration(encoder, _designs(material))
        stages.append(planner.stage("calibration", [trial.probe for trial in prompts], reply=1))
    for sweep in sweeps:
        stages += planner.ablation(sweep, material)
    return Plan(stages, cost.weight_bytes, max(stage.cache_bytes for stage in stages))


@dataclass(frozen=True)
class _Planner:
    cost: Cost
    # Without the model's limit.
    encoder: Encoder

    def detection(self, material: Material, limited: Encoder, suffix: str) -> Iterator[Stage]:
        designs = _designs(material)
        if material.rows is not None:
            limited.encode_all(material.rows)
        if pilot.is_needed(material):
            tried = [trial.probe for trial in pilot.trials_for(material, limited, designs[0])]
            runs = 2 * len(designs)
            yield self.stage(f"pilot{suffix}, at most", tried, runs, runs)
        probes, forced = material.detection(limited, designs), material.settings.forced
        name = "detection" + suffix + ", at most" * material.stops_early
        reply = _LONG_REPLY if material.settings.thinking else _SHORT_REPLY
        yield self.stage(name, probes, reply=1 if forced else reply, keeps_trunk=True)
        if TOTAL in material.settings.detectors:
            yield self.stage(TOTAL + suffix, probes, prefills=0, reply=_TOTAL_STEPS)
        # In whole prompts, each from its needle on. A patch runs half the layers, on average.
        for detector, passes in (("patching", 2 + self.cost.heads / 4), ("atp", 2.5)):
            if detector in material.settings.detectors:
                alone = self.stage(detector + suffix, probes[:1], prefills=passes * len(probes))
                yield replace(
                    alone, trials=len(probes), prompt_tokens=alone.prompt_tokens * len(probes)
                )
        if not forced and not suffix:
            yield self.stage("no-needle control", probes[:CONTROL_TRIALS], reply=reply)

    def ablation(self, sweep: Sweep, material: Material) -> Iterator[Stage]:
        settings, heads = sweep.settings, self.cost.heads
        if settings.k and max(settings.k) > heads:
            raise InputError(f"k = {max(settings.k)}, but the model has {heads} heads. Lower --k.")
        ks = len(settings.k or [k for k in settings.default_k if k <= heads]) or 1
        names = settings.heads or settings.default_heads
        sets = [
            n for n in names for _ in range(ks * (settings.draws if n in RANDOM_CONTROLS else 1))
        ]
        rerun = sum(_RERUN_LATE if name in _LATE else _RERUN for name in sets)
        reader = ReplyRules(self.encoder, (), material.max_new_tokens)
        for load in workloads(sweep, material, reader, _designs(material)):
            runs, prefills = (1, 1) if load.is_control else (1 + len(sets), 1 + rerun)
            name = "control" if load.is_control else "ablation"
            name += f", {load.name}" * (load.name != PROBES)
            guess = _LONG_REPLY if load.reader.stop == "never" else _SHORT_REPLY
            reply, seeds = min(guess, load.reader.max_new_tokens), len(load.samplings)
            reply += _LONG_REPLY * load.reader.encoder.thinks
            yield self.stage(name, load.probes, runs * seeds, prefills * seeds, reply=reply)

    def stage(
        self,
        name: str,
        probes: Sequence[Probe],
        runs: int = 1,
        prefills: float = 1,
        *,
        reply: int = _SHORT_REPLY,
        keeps_trunk: bool = False,
    ) -> Stage:
        cost = self.cost
        prompts = [self.encoder.encode(probe).tokens for probe in probes[:_SAMPLE]]
        scale = len(probes) / len(prompts)
        room = cost.room.answering(reply)
        sizes = [unique_tokens([prompts[i] for i in members]) for members in pack(prompts, room)]
        fresh = unique_tokens(prompts) if keeps_trunk else sum(sizes)
        # Where a prefix is shared, the rest stand late and see more keys.
        keys = fmean(map(len, prompts)) * (1 - fresh / sum(map(len, prompts)) / 2)
        per_token = cost.seconds_per_token + keys * cost.seconds_per_token_pair
        step = len(sizes) * cost.seconds_per_step + len(prompts) * per_token / 2
        return Stage(
            name=name,
            trials=len(probes),
            runs=runs,
            prompt_tokens=round(scale * runs * sum(map(len, prompts))),
            computed_tokens=round(scale * prefills * fresh),
            seconds=scale * (prefills * fresh * per_token + runs * reply * step),
            cache_bytes=max(sizes) * cost.cache_bytes_per_token,
        )


def _designs(material: Material) -> list[Design]:
    return pilot.designs_of(material.settings, [])
