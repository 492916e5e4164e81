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
from locos._data.tasks import LOADERS, Grade, Task, fitting, is_task, load_task, read_task
from locos._errors import InputError
from locos._model.decoding import Sampling
from locos._names import LITERAL, NO_NEEDLE, PARAMETRIC_TASKS, PROBES, TEXT, UNANSWERABLE
from locos._options import AblateSettings, DetectSettings
from locos._run import migrate, sources
from locos._run.journal import content_key
from locos._run.own_code import is_reference, task_rows, verdict
from locos._run.records import NOTHING_ABLATED, Overlap, TrialRecord
from locos._run.sources import EVALUATION_TRIALS, NeedleSet, ProbeSource
from locos._run.workspace import Workspace
from locos._text.encoding import Encoder
from locos._text.probe import Probe, sampled, without_evidence
from locos._text.replies import ReplyRules, is_correct
from locos._text.words import fold

T = TypeVar("T")

_LITERAL_TRIALS = 40


@dataclass(frozen=True)
class Workload:
    """One task, ready to be answered."""

    name: str
    probes: Sequence[Probe]
    rules: ReplyRules
    # None for the text task, which has only a loss.
    grade: Grade | None = is_correct
    # The trials are answered once with each of these. None is greedy decoding.
    samplings: Sequence[Sampling | None] = (None,)
    # A control is answered by the intact model alone.
    is_control: bool = False
    # Hashes of its file or data set, current one first. The run's stored hash must be among them.
    contents: Sequence[str] = ()
    # The prompts that mean ablation averages over, if not the run's calibration prompts.
    calibration: Sequence[Probe] = ()
    # A hash of the user's rows, if their own grader is used: it may read any field.
    rows_hash: str = ""
    # The task's max_new_tokens before this command.
    earlier_limit: int | None = None
    overlap: Overlap = field(default_factory=Overlap)
    # For each probe, a control's question on the same context.
    follow_ups: Sequence[Probe] = ()

    @property
    def metrics(self) -> list[str]:
        if self.grade is None:
            return ["loss"]
        # If the model reasons first, the gold's probability right after the prompt means nothing.
        if self.rules.encoder.thinks or self.rules.stop == "never":
            return ["accuracy", "rouge_l"]
        return ["accuracy", "rouge_l", "gold_logprob"]


class Grader(NamedTuple):
    """The user's ``grade(reply, row)``."""

    grade: Callable[[str, Mapping[str, Any]], object]
    # Added to a task's name, which keeps the results of two graders apart.
    suffix: str = ""
    code_hash: str = ""
    # module:name
    reference: str = ""


@dataclass(frozen=True)
class History:
    """What a run already has, by task. An option that is not given again keeps its value here."""

    trials: Mapping[str, int] = field(default_factory=dict)
    seeds: Mapping[str, int] = field(default_factory=dict)
    reply_limits: Mapping[str, int] = field(default_factory=dict)
    # The tasks on which any heads were ablated.
    ablated: Collection[str] = ()
    # Tasks begun in an older run format keep its rules: they take a file's first rows, end a reply
    # at a line break, and always take their means over the run's calibration prompts.
    first_rows: Collection[str] = ()
    stop_at_line_break: Collection[str] = ()
    run_means: Collection[str] = ()

    @classmethod
    def of(cls, space: Workspace) -> "History":
        if space.found is None:
            return cls()
        sizes, draws, manifest = space.tables.conditions(), space.tables.draws(), space.run.manifest
        return cls(
            trials={t: sources.count_original(ids) for t, ids in space.tables.trial_ids().items()},
            seeds={task: counts.get(NOTHING_ABLATED, 1) for task, counts in draws.items()},
            reply_limits=manifest.reply_limits,
            ablated=[task for task, conditions in sizes.items() if len(conditions) > 1],
            **migrate.task_rules(manifest),
        )


@dataclass(frozen=True)
class Seen:
    """The detection trials. Testing heads on the trials that found them overstates their effect.

    They are recognised by their text, since the same row may come back with another id or file.
    """

    trials: Sequence[TrialRecord] = ()

    def has_row(self, probe: Probe) -> bool:
        """Whether a trial's prompt ends with this text and question, from the start of a word."""
        row, prompts = _backwards(f"{probe.text} {probe.question or ''}"), self._reversed_prompts
        first, last = bisect_left(prompts, row), bisect_left(prompts, row + chr(sys.maxunicode))
        return any(not prompt[len(row) :][:1].isalnum() for prompt in prompts[first:last])

    def facts(self, needles: Sequence[Needle]) -> set[str]:
        """The facts that some trial stated, in any haystack and under any name or question."""
        stated = {fold(trial.needle) for trial in self.trials}
        return {
            needle.fact
            for needle in needles
            if any(fold(needle.named(name)[0]) in stated for name in needle.names or [""])
        }

    @cached_property
    def _reversed_prompts(self) -> list[str]:
        """Each is spelt backwards, so that a binary search finds those with a given ending."""
        return sorted(_backwards(text) for t in self.trials for text in {t.prompt, t.asked})


def _backwards(text: str) -> str:
    """The text reversed, without labels such as "Question:" that a prompt may have added."""
    return " ".join(re.sub(r"\b(?:question|answer|q|a):", "", fold(text)).split())[::-1]


class TaskSet:
    """The tasks of one request. ``in_memory`` has the rows of those given in Python, by name."""

    def __init__(
        self,
        settings: AblateSettings,
        detection: DetectSettings,
        history: History | None = None,
        grader: Grader | None = None,
        in_memory: Mapping[str, Rows] | None = None,
    ) -> None:
        self.settings, self.grader = settings, grader
        self._detection, self._history = detection, history or History()
        # Whether rows that detection saw are left out of a task, or only counted.
        self._drops_seen = settings.drop_overlap and not settings.keep_overlap
        self._suffix = "+overlap" if settings.keep_overlap else ""
        self._suffix += grader.suffix if grader else ""
        self._tasks = [self._read(spec, in_memory or {}) for spec in settings.tasks]
        # Whether the options for sampling and thinking apply to any of its tasks.
        self.takes_sampling = any(
            isinstance(task, Task) and task.name not in PARAMETRIC_TASKS for task in self._tasks
        )

    def _read(self, spec: str, in_memory: Mapping[str, Rows]) -> Task | ProbeSource | str:
        """A task or a needle set. The probes and the text have nothing to read, and stay names."""
        rows: Path | Rows
        if spec in in_memory:
            rows = in_memory[spec]
        elif spec in (PROBES, LITERAL, TEXT):
            return spec
        elif is_needle_set(spec):
            return sources.whole_set(self._detection, spec)
        elif is_task(spec):
            seed, name = self._detection.seed, spec.partition("=")[0]
            trials = None if self._is_shortened(name) else self._trials(self._name(name))
            task = load_task(spec, trials, seed)
            # A pinned download is identified by its first question, a local copy by them all.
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
        # The user's grader may need the whole reply.
        stop = "never" if self.grader else task.stop
        if self._name(task.name) in self._history.stop_at_line_break:
            stop = "line"
        return replace(task, stop=stop, hash=content_key(list(map(asdict, task.probes))))

    def workloads(
        self,
        source: ProbeSource,
        encoder: Encoder,
        detection_trials: Callable[[str], Sequence[TrialRecord]] = lambda _: (),
    ) -> list[Workload]:
        """One for each task, and then the probes' controls.

        ``detection_trials(name)`` gives the trials that found the heads to be tested on a task.
        """
        workloads = []
        for task in self._tasks:
            if isinstance(task, Task):
                seen = Seen(detection_trials(self._name(task.name)) if task.rows else ())
                workloads.append(self._task_workload(task, source, encoder, seen))
            elif isinstance(task, NeedleSet):
                seen = Seen(detection_trials(task.name + self._suffix))
                workloads.append(self._needle_workload(task, source, encoder, seen))
            elif task == TEXT:
                workloads.append(self._text_workload(encoder))
            else:
                name, probes = (
                    f"{task}{self._suffix}",
                    source.twins() if task == LITERAL else source,
                )
                if probes is None:
                    raise InputError("Only the built-in probes have literal twins.")
                seen = Seen(detection_trials(name))
                workloads.append(self._probe_workload(name, probes, encoder, seen))
        if main := next((each for each in workloads if each.name == PROBES + self._suffix), None):
            workloads += self._controls(main, source, encoder)
            if self.settings.scope == "question":
                follow_ups = source.unanswerable(main.probes)
                workloads[workloads.index(main)] = replace(main, follow_ups=follow_ups)
        return workloads

    def _probe_workload(
        self, name: str, source: ProbeSource, encoder: Encoder, seen: Seen
    ) -> Workload:
        """The held-out probes of a source."""
        settings, rules = source.settings, source.rules(encoder)
        limit = settings.max_new_tokens or settings.ablation_max_new_tokens or rules.max_new_tokens
        if source.rows:
            # Even a held-out row may have been seen: a file may have it twice, in two groups.
            drops_seen = self._drops_seen and source.holds_out
            rows = source.probes("evaluation", encoder, None)
            unseen = _unseen(name, rows, seen.has_row, source) if drops_seen else rows
            probes = self._sample(name, unseen, settings.first_rows)
            overlap = Overlap(
                left_out=len(rows) - len(unseen), tested=sum(map(seen.has_row, probes))
            )
        else:
            probes = source.held_out(encoder, self._trials(name))
            groups = {trial.group for trial in seen.trials}
            facts = seen.facts(source.needles) if isinstance(source, NeedleSet) else groups
            overlap = Overlap(tested=sum(probe.group in facts for probe in probes))
        return Workload(
            name,
            probes,
            replace(rules, max_new_tokens=self._reply_limit(name) or limit),
            self._grade(is_correct, {}),
            earlier_limit=self._history.reply_limits.get(name, limit),
            overlap=overlap,
        )

    def _controls(
        self, main: Workload, source: ProbeSource, encoder: Encoder
    ) -> Iterator[Workload]:
        """The same probes with literal needles, with none, and with questions on something else."""
        control, name = replace(main, is_control=True, overlap=Overlap()), LITERAL + self._suffix
        is_ablated = LITERAL in self.settings.tasks or name in self._history.ablated
        if (twins := source.twins()) and not is_ablated:
            count = sources.count_original(probe.id for probe in main.probes)
            # Each twin context costs as much as a whole sweep from the question on.
            if "question" in (self.settings.scope, self._detection.sweep_scope):
                count = min(count, max(_LITERAL_TRIALS, self._history.trials.get(name, 0)))
            yield replace(control, name=name, probes=twins.held_out(encoder, count))
        yield replace(control, name=NO_NEEDLE + self._suffix, probes=without_evidence(main.probes))
        if unanswerable := source.unanswerable(main.probes):
            yield replace(control, name=UNANSWERABLE + self._suffix, probes=unanswerable)

    def _needle_workload(
        self, whole: NeedleSet, source: ProbeSource, encoder: Encoder, seen: Seen
    ) -> Workload:
        """A needle set at the run's lengths, without the facts that detection saw."""
        facts = seen.facts(whole.needles) if self._drops_seen else set()
        needles = _unseen(whole.name, whole.needles, lambda needle: needle.fact in facts, source)
        rest = replace(whole, needles=needles).changed(lengths=source.settings.lengths)
        workload = self._probe_workload(whole.name + self._suffix, rest, encoder, seen)
        workload.overlap.left_out = len(whole.needles) - len(needles)
        return replace(workload, contents=[content_key(whole.hash)])

    def _text_workload(self, encoder: Encoder) -> Workload:
        texts = prose_probes(self._trials(TEXT) or EVALUATION_TRIALS)
        rules = ReplyRules(replace(encoder, thinks=False, plain_texts=True), (), max_new_tokens=1)
        return Workload(TEXT, texts, rules, grade=None)

    def _task_workload(
        self, task: Task, source: ProbeSource, encoder: Encoder, seen: Seen
    ) -> Workload:
        """A published task, or a sample of the user's rows."""
        name, settings = self._name(task.name), self._settings_for(task.name)
        probes, overlap = task.probes, Overlap()
        if task.rows:
            unseen = _unseen(name, probes, seen.has_row, source) if self._drops_seen else probes
            probes = self._sample(name, unseen, name in self._history.first_rows)
            overlap.left_out = len(task.probes) - len(unseen)
            overlap.tested = sum(map(seen.has_row, probes))
            sources.warn_of_sample(task.name, len(unseen), len(probes))
        encoder = replace(encoder, thinks=settings.thinking or encoder.thinks)
        if not task.rows and self._is_shortened(task.name):
            length = max(source.lengths("evaluation", encoder))
            probes = fitting(task, length, encoder, self._trials(name))
        sources.warn_of_missing_bos(probes, encoder)

        limit = self._reply_limit(name) or task.max_new_tokens
        # The stored hash includes the reply limit, which may have been raised since.
        limits = limit, self._history.reply_limits.get(name), task.max_new_tokens
        first, runs = self._detection.seed, max(settings.seeds, self._history.seeds.get(name, 0))
        samplings = [
            Sampling(settings.temperature, settings.top_p, seed, top_k=settings.top_k)
            for seed in range(first, first + runs)
            if settings.temperature
        ]
        # The paper's authors take each task's means over its own prompts.
        own_means = self._detection.follows_paper and name not in self._history.run_means
        return Workload(
            name,
            probes,
            ReplyRules(encoder, (), limit, task.stop),
            self._grade(task.grade, task.rows),
            samplings or [None],
            contents=[content_key((task.hash, each)) for each in limits],
            rows_hash=content_key(repr(task.rows)) if self.grader else "",
            calibration=probes[: sources.CALIBRATION_PROMPTS] if own_means else [],
            earlier_limit=self._history.reply_limits.get(name, task.max_new_tokens),
            overlap=overlap,
        )

    def _is_shortened(self, task: str) -> bool:
        """Whether a published task's prompts are to be no longer than the held-out probes."""
        return self._detection.scaled_down and task not in PARAMETRIC_TASKS

    def _sample(self, name: str, rows: Sequence[Probe], first_rows: bool) -> list[Probe]:
        trials = self._trials(name)
        return list(rows[:trials]) if first_rows else sampled(rows, trials, self._detection.seed)

    def _settings_for(self, task: str) -> AblateSettings:
        """Parametric tasks are always greedy, like the probes that they are compared with."""
        return AblateSettings() if task in PARAMETRIC_TASKS else self.settings

    def _name(self, task: str) -> str:
        """The task's name in the tables, which says how it was answered: musique+T0.6+p0.95."""
        settings = self._settings_for(task)
        name = f"{task}+thinking" if settings.thinking else task
        if settings.temperature:
            name += f"+T{settings.temperature:g}"
            name += f"+p{settings.top_p:g}" if settings.top_p < 1 else ""
            name += f"+k{settings.top_k}" if settings.top_k else ""
        return name + self._suffix

    def _trials(self, name: str) -> int | None:
        """--trials; else as many as the run has, with or without this grader; else the default."""
        known = self._history.trials
        without_grader = name.removesuffix(self.grader.suffix) if self.grader else name
        earlier = known.get(name) or known.get(without_grader)
        return self.settings.trials or earlier or self.settings.default_trials

    def _reply_limit(self, name: str) -> int | None:
        return self.settings.max_new_tokens or self._history.reply_limits.get(name)

    def _grade(self, default: Grade, rows: Mapping[str, Mapping[str, Any]]) -> Grade:
        if (grader := self.grader) is None:
            return default
        return lambda reply, probe: verdict(
            grader.grade, reply, rows.get(probe.id) or _row(probe), probe.id
        )


def _unseen(
    task: str, items: Sequence[T], is_seen: Callable[[T], bool], source: ProbeSource
) -> list[T]:
    """The items that detection did not see. If it saw all, and held none out, all are kept."""
    unseen = [item for item in items if not is_seen(item)]
    if not unseen and source.holds_out:
        raise InputError(
            f"All of {task} was used to find the heads, which leaves nothing to test them on. Use "
            "other rows, or --keep-overlap."
        )
    return unseen or list(items)


def _row(probe: Probe) -> dict[str, Any]:
    """A probe as a row of a probe file, for the user's grader."""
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
