"""--dry-run: the trials, tokens, memory and time of a job, without loading any weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from locos._model.cost import Cost
from locos._run.workspace import Workspace
from locos._text.encoding import Trial
from locos._text.probe import Probe

# A dry run tokenises only this many probes and extrapolates. Generated ones are evenly mixed.
_SAMPLE = 128
# Guesses at the longest reply in a batch, in tokens.
GUESSED_SHORT_REPLY, GUESSED_LONG_REPLY = 10, 300


@dataclass
class Stage:
    """One line of a dry run's plan."""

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
    """--dry-run: estimates each stage's tokens, time and memory without loading the weights."""

    def __init__(self, space: Workspace, *, thinks: bool) -> None:
        self.space, self.cost = space, Cost.of(space.model)
        self.encoder, self._stages = space.encoder(thinks=thinks), list[Stage]()

    def plan(self) -> Plan:
        cache = max((stage.cache_bytes for stage in self._stages), default=0)
        return Plan(self._stages, self.cost.weight_bytes, cache)

    def add(
        self,
        name: str,
        prompts: Sequence[Probe | Trial],
        runs: int = 1,
        prefills: float | None = None,
        *,
        reply: int = GUESSED_SHORT_REPLY,
        keeps_prefixes: bool = False,
        from_question: bool = False,
    ) -> Stage:
        """Add a stage that answers each prompt ``runs`` times.

        ``prefills`` is their cost in full prefills: less than ``runs`` if early layers are shared.
        With ``from_question``, the runs after the first read only the questions again.
        """
        sample = [p if isinstance(p, Trial) else self.encoder.encode(p) for p in prompts[:_SAMPLE]]
        tokens, scale = [trial.tokens for trial in sample], len(prompts) / len(sample)
        effort = self.cost.effort(tokens, reply, sweeps=not keeps_prefixes)
        prefills = runs if prefills is None else prefills
        if from_question and any(trial.context for trial in sample):
            questions = sum(len(trial.tokens) - trial.context for trial in sample)
            prefills = 1 + (runs - 1) * questions / effort.tokens
        elif not effort.reuses_layers:
            prefills = max(prefills, runs)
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
