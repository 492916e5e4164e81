"""What --tasks names: questions, with the way in which each is answered and graded."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from locos._detectors import is_joint
from locos._errors import InputError
from locos._experiments import sources
from locos._experiments.own_code import is_reference, task_rows, verdict
from locos._experiments.sources import EVALUATION_TRIALS, Needles, ProbeSource
from locos._model.batching import Sampling
from locos._probes.files import Rows
from locos._probes.filler import passages
from locos._probes.needle_sets import Needle, is_needle_set
from locos._probes.probe import Framing, Probe, sampled, without_evidence
from locos._probes.words import fold
from locos._run.journal import content_key
from locos._run.records import (
    LITERAL,
    NO_NEEDLE,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
    Overlap,
    TrialRecord,
)
from locos._settings import AblateSettings, DetectSettings
from locos._tasks.tasks import LOADERS, Task, is_task, load_task, read_task
from locos._trials.encoding import Encoder
from locos._trials.grading import is_correct
from locos._trials.replies import ReplyRules

T = TypeVar("T")
Grade = Callable[[str, Probe], bool]
# The parametric tasks that need no download.
_RECALL, _RECALL_TRIALS = ("cities", "arithmetic"), 60


@dataclass(frozen=True)
class Workload:
    name: str
    probes: Sequence[Probe]
    rules: ReplyRules
    # None for a text, which has only a loss.
    grade: Grade | None = is_correct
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
    overlap: Overlap = field(default_factory=Overlap)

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
    reference: str = ""


@dataclass(frozen=True)
class History:
    """What a run has of each task. A further command goes on in the same way."""

    trials: Mapping[str, int] = field(default_factory=dict)
    reply_limits: Mapping[str, int] = field(default_factory=dict)
    ablated: Collection[str] = ()
    format_1: Collection[str] = ()
    seeds: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Seen:
    """The trials that chose the heads. They are known by content: ids and files may be others."""

    trials: Sequence[TrialRecord] = ()
    leave_out: bool = False

    def has_row(self, probe: Probe) -> bool:
        """Whether a prompt ends with its text and question. A template may come before them."""
        asked = Framing.after.format(question=probe.question) if probe.question else ""
        row = fold(probe.text + asked)[::-1]
        first, last = (bisect_left(self._backwards, row + end) for end in ("", chr(sys.maxunicode)))
        return any(not prompt[len(row) :][:1].isalnum() for prompt in self._backwards[first:last])

    def facts(self, needles: Sequence[Needle]) -> set[str]:
        """A fact is the same in any haystack, and under any name or question."""
        stated = {fold(trial.needle) for trial in self.trials}
        return {
            n.fact for n in needles for who in n.names or [""] if fold(n.named(who)[0]) in stated
        }

    def others(
        self, task: str, rows: Sequence[T], is_seen: Callable[[T], bool], source: ProbeSource
    ) -> list[T]:
        rest = [row for row in rows if not (self.leave_out and is_seen(row))]
        # Whoever holds nothing out has chosen to test on such rows.
        if not rest and source.holds_out:
            raise InputError(
                f"All of {task} chose the heads, which leaves nothing to test them on. Use other "
                "rows, or --keep-overlap."
            )
        return rest or list(rows)

    @cached_property
    def _backwards(self) -> list[str]:
        """Sorted, so that the prompts with one ending lie together."""
        return sorted(fold(text)[::-1] for t in self.trials for text in {t.prompt, t.asked})


# By task, the trials that chose the heads that it is tested with.
SeenBy = Callable[[str], Seen]
_Maker = Callable[[ProbeSource, Encoder, SeenBy], Workload]


class Sweep:
    """The tasks of one ablation command, read and checked before any tokenizer is loaded."""

    def __init__(
        self,
        settings: AblateSettings,
        detection: DetectSettings,
        history: History | None = None,
        grader: Grader | None = None,
        given: Mapping[str, Rows] | None = None,
        *,
        keep_overlap: bool = False,
    ) -> None:
        self.keep_overlap = keep_overlap
        self.settings, self.grader, self._detection = settings, grader, detection
        self._history, self._given = history or History(), given or {}
        # Whether some task is answered as the options for sampling and thinking say.
        self.takes_sampling = False
        self._makers = [self._read(spec) for spec in settings.tasks]

    def workloads(
        self, source: ProbeSource, encoder: Encoder, seen_by: SeenBy = lambda _: Seen()
    ) -> list[Workload]:
        """The tasks that were asked for, and after them the controls of the held-out probes."""
        found = [make(source, encoder, seen_by) for make in self._makers]
        suffix = self._suffix
        if (own := next((each for each in found if each.name == PROBES + suffix), None)) is None:
            return found
        control = replace(own, is_control=True, overlap=Overlap())
        is_ablated = LITERAL in self.settings.tasks or LITERAL + suffix in self._history.ablated
        if (twins := source.twins()) and not is_ablated:
            literal = twins.probes("evaluation", encoder, len(own.probes))
            found.append(replace(control, name=LITERAL + suffix, probes=literal))
        bare = without_evidence(own.probes)
        return [*found, replace(control, name=NO_NEEDLE + suffix, probes=bare)]

    def _read(self, spec: str) -> _Maker:
        if spec in self._given:
            return self._of_rows(read_task(spec, self._given[spec], self.settings.reading))
        if spec in (PROBES, LITERAL):
            return partial(self._of_source, spec)
        if spec == TEXT:
            return self._of_text
        if is_needle_set(spec):
            return partial(self._of_needles, sources.whole_set(self._detection, spec))
        if is_task(spec):
            seed, family = self._detection.seed, spec.partition("=")[0]
            task = load_task(spec, self._trials(self._name(family)), seed)
            # More trials keep the first, so it stands for a pinned source. A copy may change.
            known = load_task(spec, None, seed).probes if "=" in spec else task.probes[:1]
            content = content_key([(p.text, p.question, p.answers) for p in known])
            return self._of_task(task, content)
        if Path(spec).exists():
            return self._of_rows(
                replace(read_task(str(Path(spec)), Path(spec), self.settings.reading), name=spec)
            )
        if is_reference(spec):
            return self._of_rows(read_task(spec, task_rows(spec), self.settings.reading))
        raise InputError(
            f"--tasks {spec} is neither a file, nor package.module:name, nor one of: {PROBES}, "
            f"{LITERAL}, {TEXT}, {', '.join(LOADERS)}, nolima, niah."
        )

    def _of_source(
        self, task: str, source: ProbeSource, encoder: Encoder, seen_by: SeenBy
    ) -> Workload:
        if (asked := source.twins() if task == LITERAL else source) is None:
            raise InputError("Only the built-in probes have literal twins.")
        name, settings, rules = task + self._suffix, source.settings, source.rules(encoder)
        usual = settings.max_new_tokens or settings.ablation_max_new_tokens or rules.max_new_tokens
        seen, trials = seen_by(name), self._trials(name)
        if source.rows:
            # A file may hold one row twice, in two groups.
            seen = seen if source.holds_out else replace(seen, leave_out=False)
            rows = source.probes("evaluation", encoder, None)
            probes, overlap = self._sample(name, rows, seen, source, settings.format_1)
        else:
            probes = asked.probes("evaluation", encoder, trials)
            facts = {trial.group for trial in seen.trials}
            facts = seen.facts(source.needles.needles) if isinstance(source, Needles) else facts
            overlap = Overlap(tested=sum(probe.group in facts for probe in probes))
        return Workload(
            name,
            probes,
            replace(rules, max_new_tokens=self._limit(name) or usual),
            self._grade(is_correct, {}),
            earlier_limit=self._history.reply_limits.get(name, usual),
            overlap=overlap,
        )

    def _of_needles(
        self, whole: ProbeSource, source: ProbeSource, encoder: Encoder, seen_by: SeenBy
    ) -> Workload:
        assert isinstance(whole, Needles)
        seen, needles = seen_by(whole.name + self._suffix), whole.needles.needles
        facts = seen.facts(needles)
        rest = seen.others(whole.name, needles, lambda needle: needle.fact in facts, source)
        part = replace(whole, needles=replace(whole.needles, needles=rest))
        part = part.changed(lengths=source.settings.lengths)
        found = self._of_source(whole.name, part, encoder, lambda _: seen)
        found.overlap.left_out = len(needles) - len(rest)
        return replace(found, contents=[content_key(whole.hash)])

    def _of_text(self, _source: ProbeSource, encoder: Encoder, _seen_by: SeenBy) -> Workload:
        texts = passages(self._trials(TEXT) or EVALUATION_TRIALS)
        rules = ReplyRules(replace(encoder, thinks=False, plain_texts=True), (), max_new_tokens=1)
        return Workload(TEXT, texts, rules, grade=None)

    def _of_rows(self, task: Task) -> _Maker:
        # Only the user's grader knows how much of a reply it needs.
        stop = "never" if self.grader else task.stop
        stop = "line" if self._name(task.name) in self._history.format_1 else stop
        content = content_key(list(map(asdict, task.probes)))
        return self._of_task(replace(task, stop=stop), content, is_own=True)

    def _sample(
        self, name: str, rows: Sequence[Probe], seen: Seen, source: ProbeSource, format_1: bool
    ) -> tuple[list[Probe], Overlap]:
        rest, trials = seen.others(name, rows, seen.has_row, source), self._trials(name)
        probes = rest[:trials] if format_1 else sampled(rest, trials, self._detection.seed)
        tested = sum(map(seen.has_row, probes))
        return probes, Overlap(left_out=len(rows) - len(rest), tested=tested)

    def _of_task(self, task: Task, content: str, *, is_own: bool = False) -> _Maker:
        name, settings, seed = self._name(task.name), self._manner(task.name), self._detection.seed
        self.takes_sampling |= task.name not in PARAMETRIC_TASKS
        limit = self._limit(name) or task.max_new_tokens
        # A stored hash holds the limit too, which may since have been raised.
        limits = limit, self._history.reply_limits.get(name), task.max_new_tokens
        sampling = partial(Sampling, settings.temperature, settings.top_p, top_k=settings.top_k)
        runs = max(settings.seeds, self._history.seeds.get(name, 0))
        seeds = range(seed, seed + runs) if settings.temperature else ()
        # The authors take each task's means over its own prompts.
        own_means = self._detection.preset == "paper" and name not in self._history.format_1

        def make(source: ProbeSource, encoder: Encoder, seen_by: SeenBy) -> Workload:
            probes, overlap = task.probes, Overlap()
            if is_own:
                format_1 = name in self._history.format_1
                probes, overlap = self._sample(name, probes, seen_by(name), source, format_1)
                sources.warn_of_sample(task.name, len(task.probes) - overlap.left_out, len(probes))
            encoder = replace(encoder, thinks=settings.thinking or encoder.thinks)
            sources.warn_of_missing_bos(probes, encoder)
            return Workload(
                name,
                probes,
                ReplyRules(encoder, (), limit, task.stop),
                self._grade(task.grade, task.rows),
                [sampling(each) for each in seeds] or [None],
                contents=[content_key((content, each)) for each in limits],
                graded_on=content_key(repr(task.rows)) if self.grader else "",
                calibration=probes[: sources.CALIBRATION_PROMPTS * own_means],
                earlier_limit=self._history.reply_limits.get(name, task.max_new_tokens),
                overlap=overlap,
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
        return "+overlap" * self.keep_overlap + (self.grader.suffix if self.grader else "")

    def _trials(self, name: str) -> int | None:
        known = self._history.trials
        ungraded = name.removesuffix(self.grader.suffix) if self.grader else name
        own = known.get(name) or known.get(ungraded)
        return self.settings.trials or own or self.settings.default_trials

    def _limit(self, name: str) -> int | None:
        return self.settings.max_new_tokens or self._history.reply_limits.get(name)

    def _grade(self, usual: Grade, rows: Mapping[str, Mapping[str, Any]]) -> Grade:
        if (grader := self.grader) is None:
            return usual
        return lambda reply, probe: verdict(
            grader.grade, reply, rows.get(probe.id) or _row(probe), probe.id
        )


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
