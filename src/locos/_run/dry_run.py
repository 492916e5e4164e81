"""--dry-run: the trials, tokens, memory and time of a job, without loading any weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from locos._model.cost import Cost
from locos._names import PROBES, parse_task
from locos._run.records import AblationOutput, TrialRecord, is_cut
from locos._run.workspace import Workspace
from locos._text.encoding import Trial
from locos._text.probe import Probe
from locos._text.replies import ReplyRules

# A dry run tokenises only this many probes and extrapolates. Generated ones are evenly mixed.
_SAMPLE = 128
# Guesses at a reply's tokens, for a task that the run has not answered yet.
_GUESSED_SHORT_REPLY, _GUESSED_LONG_REPLY = 10, 300


class ReplyLength(NamedTuple):
    """In tokens. A batch is decoded until its longest reply ends."""

    mean: float
    longest: int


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

    def reply_length(self, task: str, rules: ReplyRules) -> ReplyLength:
        """Judged by the run's own replies to the task, or to the detection trials for probes."""
        trials, outputs = self._stored
        own: Sequence[AblationOutput | TrialRecord] = [o for o in outputs if o.task == task]
        own = own or (trials if parse_task(task).base.startswith(PROBES) else [])
        limit, measure = rules.max_new_tokens, self.encoder.measure
        guess = _GUESSED_LONG_REPLY if rules.stop == "never" else _GUESSED_SHORT_REPLY
        # One more token ends a reply. One that was cut may run to a raised limit.
        lengths = sorted(
            limit if is_cut(each.ending) else min(measure(each.output) + 1, limit)
            for each in own[:: len(own) // _SAMPLE or 1]
        ) or [min(guess, limit)]
        thinking_trials = trials if self.encoder.thinks else []
        thoughts = [
            t.generated_tokens - measure(t.output) for t in thinking_trials if t.generated_tokens
        ]
        thinking = round(fmean(thoughts or [_GUESSED_LONG_REPLY])) if rules.encoder.thinks else 0
        return ReplyLength(thinking + fmean(lengths), thinking + lengths[len(lengths) * 19 // 20])

    @cached_property
    def _stored(self) -> tuple[list[TrialRecord], list[AblationOutput]]:
        """The run's replies. A teacher-forced trial has none."""
        if (run := self.space.found) is None or run.manifest.detection is None:
            return [], []
        return [trial for trial in run.trials() if trial.ending], run.ablation_outputs()

    def add(
        self,
        name: str,
        prompts: Sequence[Probe | Trial],
        runs: int = 1,
        prefills: float | None = None,
        *,
        reply: ReplyLength | int = _GUESSED_SHORT_REPLY,
        keeps_prefixes: bool = False,
        readings: int = 0,
    ) -> Stage:
        """Add a stage that answers each prompt ``runs`` times.

        ``prefills`` is their cost in full prefills: less than ``runs`` if early layers are shared.
        With ``readings``, only that many runs read the contexts, and the others just the questions.
        """
        sample = [p if isinstance(p, Trial) else self.encoder.encode(p) for p in prompts[:_SAMPLE]]
        tokens, scale = [trial.tokens for trial in sample], len(prompts) / len(sample)
        mean, longest = (reply, reply) if isinstance(reply, int) else reply
        effort = self.cost.effort(tokens, longest, sweeps=not keeps_prefixes)
        prefills = runs if prefills is None else prefills
        questions, steps = 0, float(runs * longest)
        if readings and any(trial.context for trial in sample):
            questions = (runs - readings) * sum(len(t.tokens) - t.context for t in sample)
            prefills, steps = readings, longest * max(runs / effort.sets_at_once, readings)
        elif not effort.reuses_layers:
            prefills = max(prefills, runs)
        seconds = prefills * effort.reading_seconds + steps * effort.step_seconds
        seconds += (questions + runs * len(sample) * mean) * effort.token_seconds
        stage = Stage(
            name=name,
            trials=len(prompts),
            runs=runs,
            prompt_tokens=round(scale * runs * sum(map(len, tokens))),
            computed_tokens=round(scale * (prefills * effort.tokens + questions)),
            seconds=scale * seconds,
            cache_bytes=effort.cache_bytes,
        )
        self._stages.append(stage)
        return stage
