"""--dry-run: the trials, tokens, memory and time of a job, without loading any weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from locos._errors import InputError
from locos._experiments import pilot
from locos._experiments.detection import CONTROL_TRIALS
from locos._experiments.head_sets import RANDOM
from locos._experiments.material import Material
from locos._model.checks import context_limit
from locos._model.cost import Cost
from locos._model.loading import Source
from locos._probes.probe import Probe
from locos._run.records import CONTROLS, PROBES
from locos._settings import AblateSettings, DetectSettings
from locos._trials.encoding import Encoder, Trial
from locos._trials.packing import pack, unique_tokens

# Guesses: the length of the longest reply in a pack, and the share of the layers that a sweep
# over a ranking's heads, which mostly lie late, has to run again.
_REPLY_TOKENS = 10
_RERUN_SHARE = 0.45


@dataclass(frozen=True)
class Stage:
    name: str
    trials: int
    prompt_tokens: int
    # What is left to compute once prefixes and layers are shared.
    computed_tokens: int
    seconds: float


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    weight_bytes: int
    cache_bytes: int


def plan(
    source: Source,
    settings: DetectSettings,
    sweep: AblateSettings | None,
    files: Mapping[str, Sequence[Probe]],
) -> Plan:
    material, cost = Material.read(settings), Cost.of(source)
    limit = context_limit(source.config())
    encoder = Encoder(source.tokenizer(), thinks=settings.thinking, limit=limit)
    material.require_fit(encoder)
    designs = pilot.designs_of(settings, [])
    held: list[int] = []

    def stage(name: str, trials: Sequence[Trial], runs: int = 1, prefills: float = 1) -> Stage:
        prompts = [trial.tokens for trial in trials]
        sizes = [unique_tokens([prompts[i] for i in members]) for members in pack(prompts)]
        held.extend(sizes)
        reading = sum(
            n * (cost.seconds_per_token + n * cost.seconds_per_token_pair / 2) for n in sizes
        )
        step = len(sizes) * cost.seconds_per_step + len(trials) * cost.seconds_per_token / 2
        seconds = prefills * reading + runs * _REPLY_TOKENS * step
        total = runs * sum(map(len, prompts))
        return Stage(name, runs * len(trials), total, round(prefills * sum(sizes)), seconds)

    detection = material.detection(encoder, designs)
    stages = [stage("detection", detection)]
    if pilot.is_needed(material):
        tried = pilot.trials_for(material, encoder, designs[0])
        stages.insert(0, stage("pilot, at most", tried, 2 * len(designs), 2 * len(designs)))
    if not settings.forced:
        stages.append(stage("no-needle control", detection[:CONTROL_TRIALS]))
    if sweep is not None:
        if sweep.k and max(sweep.k) > cost.heads:
            raise InputError(
                f"k = {max(sweep.k)}, but the model has {cost.heads} heads. Lower --k."
            )
        ks = len(sweep.k or [k for k in sweep.default_k if k <= cost.heads]) or 1
        names = sweep.heads or ("locos", "wu", *CONTROLS)
        sets = [name for name in names for _ in range(ks * (sweep.draws if name in RANDOM else 1))]
        prefills = sum(1 if name == "random" else _RERUN_SHARE for name in sets)
        held_out = material.probes("evaluation", encoder, designs, sweep.trials)
        if sweep.mode.endswith("mean"):
            stages.append(stage("calibration", material.calibration(encoder, designs)))
        for task in sweep.tasks:
            trials = encoder.encode_all(files.get(task, held_out)[: sweep.trials])
            # The intact model comes on top, and on the held-out probes so do their controls.
            intact = 1 if task != PROBES else 3 if material.rows is None else 2
            name = "ablation" if task == PROBES else f"ablation, {task}"
            stages.append(stage(name, trials, len(sets) + intact, prefills + intact))
    return Plan(stages, cost.weight_bytes, max(held) * cost.cache_bytes_per_token)
