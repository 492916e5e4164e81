"""From the names in --tasks to workloads: questions, and how each is answered and graded.

A `TaskSet` reads the names in two steps. Files and data sets are read when it is made, so that bad
input is refused before a model loads. `TaskSet.workloads` then builds what needs the tokenizer.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from locos._data.builtin import prose_probes
from locos._data.files import Rows
from locos._data.haystack import Needle, is_needle_set
from locos._data.tasks import LOADERS, Grade, Task, is_task, load_task, read_task
from locos._detectors import is_joint
from locos._errors import InputError
from locos._model.decoding import Sampling
from locos._names import LITERAL, NO_NEEDLE, PARAMETRIC_TASKS, PROBES, TEXT
from locos._options import AblateSettings, DetectSettings
from locos._run import sources
from locos._run.journal import content_key
from locos._run.own_code import is_reference, task_rows, verdict
from locos._run.records import Overlap, TrialRecord
from locos._run.sources import EVALUATION_TRIALS, NeedleSet, ProbeSource
from locos._text.encoding import Encoder
from locos._text.probe import Probe, sampled, without_evidence
from locos._text.replies import ReplyRules, is_correct
from locos._text.words import fold

T = TypeVar("T")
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
    # Hashes of its file or data set. Stored results are kept if the run's hash is any of these.
    contents: Sequence[str] = ()
    # The prompts that mean ablation averages over, if not the run's calibration prompts.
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
    # Added to a task's name, which keeps the results of two graders apart.
    suffix: str = ""
    code_hash: str = ""
    reference: str = ""


@dataclass(frozen=True)
class History:
    """By task, what a run already holds. Options that are not given again keep these values."""

    trials: Mapping[str, int] = field(default_factory=dict)
    reply_limits: Mapping[str, int] = field(default_factory=dict)
    ablated: Collection[str] = ()
    # The tasks that take a file's first rows, that end a reply at a line break, and that always
    # take their means over the run's calibration prompts.
    first_rows: Collection[str] = ()
    stop_at_line_break: Collection[str] = ()
    run_means: Collection[str] = ()
    seeds: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Seen:
    """The detection trials that chose the heads, on which a test of those heads would be unfair.

    They are recognised by their text, since the same row may come back with another id or file.
    """

    trials: Sequence[TrialRecord] = ()
    # Whether they are dropped from a task, or only counted.
    leave_out: bool = False

    def has_row(self, probe: Probe) -> bool:
        """Whether a trial's prompt ends with this text and question, from the start of a word."""
        row, prompts = _backwards(f"{probe.text} {probe.question or ''}"), self._reversed_prompts
        first, last = bisect_left(prompts, row), bisect_left(prompts, row + chr(sys.maxunicode))
        return any(not prompt[len(row) :][:1].isalnum() for prompt in prompts[first:last])

    def facts(self, needles: Sequence[Needle]) -> set[str]:
        """The facts that some trial stated, in any haystack and under any name or question."""
        stated = {fold(trial.needle) for trial in self.trials}
        return {
            n.fact for n in needles for who in n.names or [""] if fold(n.named(who)[0]) in stated
        }

    @cached_property
    def _reversed_prompts(self) -> list[str]:
        """Each is spelt backwards, so that a binary search finds those with a given ending."""
        return sorted(_backwards(text) for t in self.trials for text in {t.prompt, t.asked})


def _backwards(text: str) -> str:
    """Without the labels by which a context and its question may be joined into a prompt."""
    return " ".join(re.sub(r"\b(?:question|answer|q|a):", "", fold(text)).split())[::-1]


class TaskSet:
    """The tasks of one ablation command. ``given`` holds rows in memory, by the task's name."""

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
        self.settings, self.grader, self.keep_overlap = settings, grader, keep_overlap
        self._detection, self._history = detection, history or History()
        self._suffix = "+overlap" * keep_overlap + (grader.suffix if grader else "")
        self._tasks = [self._read(spec, given or {}) for spec in settings.tasks]
        # Whether the options for sampling and thinking apply to any of its tasks.
        self.takes_sampling = any(
            isinstance(task, Task) and task.name not in PARAMETRIC_TASKS for task in self._tasks
        )

    def _read(self, spec: str, given: Mapping[str, Rows]) -> Task | ProbeSource | str:
        """A task, a needle set, or one of the three names that have nothing to read."""
        rows: Path | Rows
        if spec in given:
            rows = given[spec]
        elif spec in (PROBES, LITERAL, TEXT):
            return spec
        elif is_needle_set(spec):
            return sources.whole_set(self._detection, spec)
        elif is_task(spec):
            seed = self._detection.seed
            task = load_task(spec, self._trials(self._name(spec.partition("=")[0])), seed)
            # A pinned data set is known by its first question. A local copy may change anywhere.
            known = load_task(spec, None, seed).probes if "=" in spec else task.probes[:1]
            return replace(task, hash=content_key([(p.text, p.question, p.answers) for p in known]))
        elif Path(spec).exists():
            rows = Path(spec)
        elif is_reference(spec):
            rows = task_rows(spec)
        else:
            raise InputError(
                f"--tasks {spec} is neither a file, nor package.module:name, nor one of: {PROBES}, "
                f"{LITERAL}, {TEXT}, {', '.join(LOADERS)}, nolima, niah."
            )
        task = read_task(spec, rows, self.settings.reading)
        # Only the user's grader knows how much of a reply it needs.
        stop = "never" if self.grader else task.stop
        stop = "line" if self._name(task.name) in self._history.stop_at_line_break else stop
        return replace(task, stop=stop, hash=content_key(list(map(asdict, task.probes))))

    def workloads(
        self,
        source: ProbeSource,
        encoder: Encoder,
        seen_by: Callable[[str], Seen] = lambda _: Seen(),
    ) -> list[Workload]:
        """One for each task, and then the controls. ``seen_by`` is given a workload's name."""
        found = []
        for task in self._tasks:
            if isinstance(task, Task):
                seen = seen_by(self._name(task.name)) if task.rows else Seen()
                found.append(self._task_workload(task, source, encoder, seen))
            elif isinstance(task, NeedleSet):
                seen = seen_by(task.name + self._suffix)
                found.append(self._needle_workload(task, source, encoder, seen))
            elif task == TEXT:
                found.append(self._text_workload(encoder))
            elif asked := source.twins() if task == LITERAL else source:
                name = f"{task}{self._suffix}"
                found.append(self._probe_workload(name, asked, encoder, seen_by(name)))
            else:
                raise InputError("Only the built-in probes have literal twins.")
        own = next((each for each in found if each.name == PROBES + self._suffix), None)
        return [*found, *self._controls(own, source, encoder)] if own else found

    def _probe_workload(
        self, name: str, source: ProbeSource, encoder: Encoder, seen: Seen
    ) -> Workload:
        """The held-out side of a probe source."""
        settings, rules = source.settings, source.rules(encoder)
        usual = settings.max_new_tokens or settings.ablation_max_new_tokens or rules.max_new_tokens
        if source.rows:
            # Held-out rows are checked too: a file may have one row twice, in two groups.
            seen = seen if source.holds_out else replace(seen, leave_out=False)
            rows = source.probes("evaluation", encoder, None)
            probes, overlap = self._sample(name, rows, seen, source, settings.first_rows)
        else:
            probes = source.probes("evaluation", encoder, self._trials(name))
            facts = {trial.group for trial in seen.trials}
            facts = seen.facts(source.needles) if isinstance(source, NeedleSet) else facts
            overlap = Overlap(tested=sum(probe.group in facts for probe in probes))
        return Workload(
            name,
            probes,
            replace(rules, max_new_tokens=self._reply_limit(name) or usual),
            self._grade(is_correct, {}),
            earlier_limit=self._history.reply_limits.get(name, usual),
            overlap=overlap,
        )

    def _controls(self, own: Workload, source: ProbeSource, encoder: Encoder) -> Iterator[Workload]:
        """The held-out probes with literal needles, unless that is a task too; and with none."""
        control, name = replace(own, is_control=True, overlap=Overlap()), LITERAL + self._suffix
        is_ablated = LITERAL in self.settings.tasks or name in self._history.ablated
        if (twins := source.twins()) and not is_ablated:
            literal = twins.probes("evaluation", encoder, len(own.probes))
            yield replace(control, name=name, probes=literal)
        yield replace(control, name=NO_NEEDLE + self._suffix, probes=without_evidence(own.probes))

    def _needle_workload(
        self, whole: NeedleSet, source: ProbeSource, encoder: Encoder, seen: Seen
    ) -> Workload:
        """A needle set at the run's lengths, less the facts that chose the heads."""
        facts = seen.facts(whole.needles) if seen.leave_out else set()
        unseen = [needle for needle in whole.needles if needle.fact not in facts]
        needles = unseen or _all_seen(whole.name, whole.needles, source)
        part = replace(whole, needles=needles).changed(lengths=source.settings.lengths)
        found = self._probe_workload(whole.name + self._suffix, part, encoder, seen)
        found.overlap.left_out = len(whole.needles) - len(needles)
        return replace(found, contents=[content_key(whole.hash)])

    def _text_workload(self, encoder: Encoder) -> Workload:
        texts = prose_probes(self._trials(TEXT) or EVALUATION_TRIALS)
        rules = ReplyRules(replace(encoder, thinks=False, plain_texts=True), (), max_new_tokens=1)
        return Workload(TEXT, texts, rules, grade=None)

    def _task_workload(
        self, task: Task, source: ProbeSource, encoder: Encoder, seen: Seen
    ) -> Workload:
        """A published task, or a sample of the user's rows."""
        name, settings = self._name(task.name), self._answering(task.name)
        probes, overlap, first_rows = task.probes, Overlap(), name in self._history.first_rows
        if task.rows:
            probes, overlap = self._sample(name, probes, seen, source, first_rows)
            sources.warn_of_sample(task.name, len(task.probes) - overlap.left_out, len(probes))
        encoder = replace(encoder, thinks=settings.thinking or encoder.thinks)
        sources.warn_of_missing_bos(probes, encoder)

        limit = self._reply_limit(name) or task.max_new_tokens
        # A stored hash holds the reply limit too, which may since have been raised.
        limits = limit, self._history.reply_limits.get(name), task.max_new_tokens
        first, runs = self._detection.seed, max(settings.seeds, self._history.seeds.get(name, 0))
        samplings = [
            Sampling(settings.temperature, settings.top_p, seed, top_k=settings.top_k)
            for seed in range(first, first + runs)
            if settings.temperature
        ]
        # The paper's authors take each task's means over its own prompts.
        own_means = self._detection.preset == "paper" and name not in self._history.run_means
        return Workload(
            name,
            probes,
            ReplyRules(encoder, (), limit, task.stop),
            self._grade(task.grade, task.rows),
            samplings or [None],
            contents=[content_key((task.hash, each)) for each in limits],
            graded_on=content_key(repr(task.rows)) if self.grader else "",
            calibration=probes[: sources.CALIBRATION_PROMPTS] if own_means else [],
            earlier_limit=self._history.reply_limits.get(name, task.max_new_tokens),
            overlap=overlap,
        )

    def _sample(
        self, name: str, rows: Sequence[Probe], seen: Seen, source: ProbeSource, first_rows: bool
    ) -> tuple[list[Probe], Overlap]:
        """The user's rows to test on, and how many of all the rows chose the heads."""
        unseen = [row for row in rows if not (seen.leave_out and seen.has_row(row))]
        rest, trials = unseen or _all_seen(name, rows, source), self._trials(name)
        probes = rest[:trials] if first_rows else sampled(rest, trials, self._detection.seed)
        tested = sum(map(seen.has_row, probes))
        return probes, Overlap(left_out=len(rows) - len(rest), tested=tested)

    def _answering(self, task: str) -> AblateSettings:
        """The dissociation score compares parametric tasks with the probes, so both are greedy."""
        return AblateSettings() if task in PARAMETRIC_TASKS else self.settings

    def _name(self, task: str) -> str:
        """As in the run's tables, where it says how the task was answered: musique+T0.6+p0.95."""
        settings = self._answering(task)
        name = task + "+thinking" * settings.thinking
        if settings.temperature:
            name += f"+T{settings.temperature:g}" + f"+p{settings.top_p:g}" * (settings.top_p < 1)
            name += f"+k{settings.top_k}" * bool(settings.top_k)
        return name + self._suffix

    def _trials(self, name: str) -> int | None:
        """As given; else what the run has, under this grader or the usual; else the default."""
        known = self._history.trials
        ungraded = name.removesuffix(self.grader.suffix) if self.grader else name
        own = known.get(name) or known.get(ungraded)
        return self.settings.trials or own or self.settings.default_trials

    def _reply_limit(self, name: str) -> int | None:
        return self.settings.max_new_tokens or self._history.reply_limits.get(name)

    def _grade(self, usual: Grade, rows: Mapping[str, Mapping[str, Any]]) -> Grade:
        if (grader := self.grader) is None:
            return usual
        return lambda reply, probe: verdict(
            grader.grade, reply, rows.get(probe.id) or _row(probe), probe.id
        )


def _all_seen(task: str, items: Sequence[T], source: ProbeSource) -> list[T]:
    """Every item chose the heads. Only a run that holds nothing out goes on to test on them."""
    if source.holds_out:
        raise InputError(
            f"All of {task} chose the heads, which leaves nothing to test them on. Use other "
            "rows, or --keep-overlap."
        )
    return list(items)


def recall_beside(asked: Sequence[AblateSettings], heads: Sequence[str]) -> list[AblateSettings]:
    """A further sweep, of parametric tasks, to show whether `locos-joint` just breaks the model."""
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
