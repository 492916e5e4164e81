"""What --tasks names: questions, with the way in which each is answered and graded."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from locos._detectors import is_joint
from locos._errors import InputError
from locos._experiments import sources
from locos._experiments.own_code import imported, is_reference
from locos._experiments.sources import EVALUATION_TRIALS, ProbeSource
from locos._model.decoding.sampling import Sampling
from locos._probes.files import Rows
from locos._probes.needle_sets import is_needle_set
from locos._probes.passages import passages
from locos._probes.probe import Probe
from locos._probes.splits import sampled, without_evidence
from locos._run.journal import content_key
from locos._run.records import LITERAL, NO_NEEDLE, PARAMETRIC_TASKS, PROBES, TEXT
from locos._settings import AblateSettings, DetectSettings
from locos._tasks import NAMES, Task, is_task, load_task, task_of_file, task_of_rows
from locos._tasks.graders import named
from locos._trials.encoding import Encoder
from locos._trials.replies import ReplyRules

Grade = Callable[[str, Probe], bool]
# The parametric tasks that need no download.
_RECALL, _RECALL_TRIALS = ("cities", "arithmetic"), 60


@dataclass(frozen=True)
class Workload:
    name: str
    probes: Sequence[Probe]
    rules: ReplyRules
    # None for a text, which has only a loss.
    grade: Grade | None = named
    # A run for each; None is greedy.
    samplings: Sequence[Sampling | None] = (None,)
    # A control is answered by the intact model alone.
    is_control: bool = False
    # Hashes of what the name stands for, where the run does not settle that. Any of them will do.
    contents: Sequence[str] = ()
    # The prompts to take means over, if they are not the run's calibration prompts.
    calibration: Sequence[Probe] = ()
    # A hash of the user's rows, where their own grader may read any field of them.
    graded_on: str = ""
    # The limit on a reply that the run had for it before this command.
    earlier_limit: int | None = None

    @property
    def metrics(self) -> list[str]:
        if self.grade is None:
            return ["loss"]
        # Where the model reasons first, the gold's chance straight after the prompt says nothing.
        reasons = self.rules.encoder.thinks or self.rules.stop == "never"
        return ["accuracy", "rouge_l", *["gold_logprob"] * (not reasons)]


class Grader(NamedTuple):
    """The user's ``grade(reply, row)``."""

    grade: Callable[[str, Mapping[str, Any]], object]
    # What it adds to a task's name, so that rows of two graders never stand as one.
    suffix: str = ""
    code_hash: str = ""


@dataclass(frozen=True)
class History:
    """What a run has of each task. A further command goes on in the same way."""

    trials: Mapping[str, int] = field(default_factory=dict)
    reply_limits: Mapping[str, int] = field(default_factory=dict)
    ablated: Collection[str] = ()
    format_1: Collection[str] = ()


class Sweep:
    """The tasks of one ablation command, read and checked before any tokenizer is loaded."""

    def __init__(
        self,
        settings: AblateSettings,
        detection: DetectSettings,
        history: History | None = None,
        grader: Grader | None = None,
        given: Mapping[str, Rows] | None = None,
    ) -> None:
        self.settings, self.grader, self._detection = settings, grader, detection
        self._history, self._given = history or History(), given or {}
        # Whether some task is answered as the options for sampling and thinking say.
        self.takes_sampling = False
        self._makers = [self._read(spec) for spec in settings.tasks]

    def workloads(self, source: ProbeSource, encoder: Encoder) -> list[Workload]:
        """The tasks that were asked for, and after them the controls of the held-out probes."""
        found = [make(source, encoder) for make in self._makers]
        suffix = self._suffix
        if (own := next((each for each in found if each.name == PROBES + suffix), None)) is None:
            return found
        control = replace(own, is_control=True)
        is_ablated = LITERAL in self.settings.tasks or LITERAL + suffix in self._history.ablated
        if (twins := source.twins()) and not is_ablated:
            literal = twins.probes("evaluation", encoder, len(own.probes))
            found.append(replace(control, name=LITERAL + suffix, probes=literal))
        bare = without_evidence(own.probes)
        return [*found, replace(control, name=NO_NEEDLE + suffix, probes=bare)]

    def _read(self, spec: str) -> Callable[[ProbeSource, Encoder], Workload]:
        if spec in self._given:
            return self._of_rows(task_of_rows(spec, self._given[spec], self.settings.reading))
        if spec in (PROBES, LITERAL):
            return partial(self._of_source, spec)
        if spec == TEXT:
            return self._of_text
        if is_needle_set(spec):
            other = sources.whole_set(self._detection, spec)
            return lambda own, encoder: self._of_source(
                other.name, other.changed(lengths=own.settings.lengths), encoder, [other.hash]
            )
        if is_task(spec):
            seed, family = self._detection.seed, spec.partition("=")[0]
            task = load_task(spec, self._trials(self._name(family)), seed)
            # More trials keep the first, so it stands for a pinned source. A copy may change.
            known = load_task(spec, None, seed).probes if "=" in spec else task.probes[:1]
            content = content_key([(p.text, p.question, p.answers) for p in known])
            return self._of_task(task, content)
        if Path(spec).exists():
            return self._of_rows(
                replace(task_of_file(Path(spec), self.settings.reading), name=spec)
            )
        if is_reference(spec):
            rows = imported(spec)
            return self._of_rows(
                task_of_rows(spec, rows() if callable(rows) else rows, self.settings.reading)
            )
        raise InputError(
            f"--tasks {spec} is neither a file, nor package.module:name, nor one of: {PROBES}, "
            f"{LITERAL}, {TEXT}, {', '.join(NAMES)}, nolima, niah."
        )

    def _of_source(
        self, name: str, source: ProbeSource, encoder: Encoder, content: Sequence[str] = ()
    ) -> Workload:
        if (asked := source.twins() if name == LITERAL else source) is None:
            raise InputError("Only the built-in probes have literal twins.")
        name, settings, rules = name + self._suffix, source.settings, source.rules(encoder)
        usual = settings.max_new_tokens or settings.ablation_max_new_tokens or rules.max_new_tokens
        return Workload(
            name,
            asked.probes("evaluation", encoder, self._trials(name)),
            replace(rules, max_new_tokens=self._limit(name) or usual),
            self._grade(named, {}),
            contents=[content_key(each) for each in content],
            earlier_limit=self._history.reply_limits.get(name, usual),
        )

    def _of_text(self, _source: ProbeSource, encoder: Encoder) -> Workload:
        texts = passages(self._trials(TEXT) or EVALUATION_TRIALS)
        rules = ReplyRules(replace(encoder, thinks=False, plain_texts=True), (), max_new_tokens=1)
        return Workload(TEXT, texts, rules, grade=None)

    def _of_rows(self, task: Task) -> Callable[[ProbeSource, Encoder], Workload]:
        name, rows = self._name(task.name), task.probes
        trials, content = self._trials(name), content_key(list(map(asdict, rows)))
        sources.warn_of_sample(task.name, len(rows), trials)
        if name in self._history.format_1:
            return self._of_task(replace(task, probes=rows[:trials], stop="line"), content)
        chosen = sampled(rows, trials, self._detection.seed)
        # Only the user's grader knows how much of a reply it needs.
        stop = "never" if self.grader else task.stop
        return self._of_task(replace(task, probes=chosen, stop=stop), content)

    def _of_task(self, task: Task, content: str) -> Callable[[ProbeSource, Encoder], Workload]:
        name, settings, seed = self._name(task.name), self._manner(task.name), self._detection.seed
        self.takes_sampling |= task.name not in PARAMETRIC_TASKS
        limit = self._limit(name) or task.max_new_tokens
        # A stored hash holds the limit too, which may since have been raised.
        limits = limit, self._history.reply_limits.get(name), task.max_new_tokens
        sampling = partial(Sampling, settings.temperature, settings.top_p, top_k=settings.top_k)
        seeds = range(seed, seed + settings.seeds) if settings.temperature else ()
        # The authors take each task's means over its own prompts.
        own_means = self._detection.preset == "paper" and name not in self._history.format_1

        def make(_source: ProbeSource, encoder: Encoder) -> Workload:
            encoder = replace(encoder, thinks=settings.thinking or encoder.thinks)
            sources.warn_of_missing_bos(task.probes, encoder)
            return Workload(
                name,
                task.probes,
                ReplyRules(encoder, (), limit, task.stop),
                self._grade(task.grade, task.rows),
                [sampling(each) for each in seeds] or [None],
                contents=[content_key((content, each)) for each in limits],
                graded_on=content_key(repr(task.rows)) if self.grader else "",
                calibration=task.probes[: sources.CALIBRATION_PROMPTS * own_means],
                earlier_limit=self._history.reply_limits.get(name, task.max_new_tokens),
            )

        return make

    def _manner(self, task: str) -> AblateSettings:
        """Parametric tasks stand beside the probes in the dissociation score: answered alike."""
        return AblateSettings() if task in PARAMETRIC_TASKS else self.settings

    def _name(self, task: str) -> str:
        settings = self._manner(task)
        name = task + "+thinking" * settings.thinking
        if settings.temperature:
            name += f"+T{settings.temperature:g}" + f"+p{settings.top_p:g}" * (settings.top_p < 1)
            name += f"+k{settings.top_k}" * bool(settings.top_k)
        return name + self._suffix

    @property
    def _suffix(self) -> str:
        return self.grader.suffix if self.grader else ""

    def _trials(self, name: str) -> int | None:
        known = self._history.trials
        own = known.get(name) or known.get(name.removesuffix(self._suffix))
        return self.settings.trials or own or self.settings.default_trials

    def _limit(self, name: str) -> int | None:
        return self.settings.max_new_tokens or self._history.reply_limits.get(name)

    def _grade(self, usual: Grade, rows: Mapping[str, Mapping[str, Any]]) -> Grade:
        if (grader := self.grader) is None:
            return usual
        return lambda reply, probe: _verdict(grader.grade(reply, rows.get(probe.id) or _row(probe)))


def recall_beside(asked: Sequence[AblateSettings], heads: Sequence[str]) -> list[AblateSettings]:
    """Joint heads are fitted to the ablation, so a test of them also asks what the model knows."""
    tasks = {task.partition("=")[0] for settings in asked for task in settings.tasks}
    joint = tuple(filter(is_joint, heads))
    if not joint or PROBES not in asked[0].tasks or tasks & {*PARAMETRIC_TASKS}:
        return []
    sizes = {"trials": None, "default_trials": _RECALL_TRIALS, "max_new_tokens": None}
    # As a default, a ranking that the run turns out to lack is passed over.
    rankings = {"heads": None, "default_heads": joint}
    return [asked[0].model_copy(update={"tasks": _RECALL, **rankings, **sizes})]


def _verdict(verdict: Any) -> bool:
    # A grade of 0.3, the word "wrong" or (False, "why") must not pass for right.
    if verdict and isinstance(verdict, Real | str | tuple | list | dict) and verdict != 1:
        raise InputError(f"grade(reply, row) must return True or False, not {verdict!r}.")
    return bool(verdict)


def _row(probe: Probe) -> dict[str, Any]:
    """A probe as a row of a probe file."""
    text = (
        {"context": probe.text, "question": probe.question}
        if probe.question
        else {"prompt": probe.text}
    )
    return text | {
        "id": probe.id,
        "answer": probe.answers[0],
        "aliases": list(probe.answers[1:]),
        "distractors": list(probe.rivals),
        "evidence": [probe.text[start:end] for start, end in probe.evidence],
        "group": probe.group,
    }
