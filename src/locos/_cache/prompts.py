"""The prompts on which a compressed cache is calibrated and tested.

In each trial the first `context` tokens are read in full and then trimmed. The rest, from the
question on, see only what the trimmed cache has kept.
"""

import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from locos._ablate.workloads import TaskSet
from locos._cite.documents import Message, as_content, as_messages
from locos._cite.prompt import chat_prompt
from locos._data.fields import NAMES, Fields, written_list
from locos._data.files import Rows, probes_with_rows, text_and_question
from locos._data.formats import plain
from locos._data.tasks import Grade
from locos._errors import InputError, warn
from locos._heads import QUESTION_TOKENS
from locos._names import LITERAL, PROBES
from locos._options import AblateSettings, CompressSettings, DetectSettings, FileSettings
from locos._run.journal import content_key
from locos._run.records import LONG_REPLIES, OWN_PROMPTS
from locos._run.runner import reply_key
from locos._run.sources import ProbeSource, read_source
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Framing, Probe, Span, sampled, split_rows
from locos._text.replies import ReplyRules
from locos._text.words import sentence_spans

_LENGTH = 2048
_LENGTH_FLAGS = re.compile("--lengths( or --ablation-lengths)?")
_CALIBRATION_REPLY_TOKENS = 16
_HELD_OUT_SHARE = 0.25
_TRIALS_PER_LONG_REPLY = 32
# The words of a sentence that are given when the model is asked to quote it.
_CUE_WORDS = 5
# How many of the user's prompts are sampled for each one that is needed.
_OVERSAMPLING = 8
_SUM_UP = "What is the text about?"
_RETELL = "Retell the whole text in your own words, with every detail."


# By a conversation's prompt, where its messages are. A control token there is plain text.
_Typed = dict[str, list[Span]]


class Questions(NamedTuple):
    trials: Sequence[Trial]
    rules: ReplyRules
    # None where there is no right answer, and only the divergence is measured.
    grade: Grade | None = None


def trial_key(task: Questions, trial: Trial) -> str:
    return content_key(reply_key(trial, task.rules), trial.context, task.grade is not None)


@dataclass(frozen=True)
class Prompts:
    calibration: Questions
    # By task, the prompts to test on. None of them is calibrated on.
    tasks: dict[str, Questions]

    @classmethod
    def of(
        cls,
        settings: CompressSettings,
        source: ProbeSource,
        encoder: Encoder,
        own_prompts: Path | Rows | None = None,
    ) -> "Prompts":
        if source.rows and settings.length:
            raise InputError("--length applies to generated probes; this run has your own.")
        # A generated prompt's length is approximate, and its reply must fit the context too.
        longest = encoder.limit * 7 // 8 if encoder.limit else _LENGTH
        length = (settings.length or min(_LENGTH, longest),)
        source = source.changed(lengths=length, ablation_lengths=length)
        try:
            tasks = _graded_tasks(settings, source, encoder)
        except InputError as error:  # The probes' errors name the options of `detect`.
            raise InputError(_LENGTH_FLAGS.sub("--length", str(error))) from None
        # The replies below are cut short, so thinking would leave no tokens for the answer.
        direct = replace(encoder, thinks=False)
        contexts = _one_per_context([trial.probe for trial in tasks[PROBES].trials])
        count = settings.trials // _TRIALS_PER_LONG_REPLY + 2
        long = ReplyRules(direct, (), settings.long_reply, "never")
        if retold := _that_fit(
            direct, [_with_question(probe, _RETELL) for probe in contexts[:count]]
        ):
            tasks[LONG_REPLIES] = Questions(retold, long)
        if own_prompts is None:
            calibration = _that_fit(direct, _probes_and_prose(source, direct, settings))
        else:
            direct = replace(direct, plain_texts=True)
            calibration, held_out = _own_prompts(own_prompts, direct, settings)
            if held_out:
                tasks[OWN_PROMPTS] = Questions(held_out, long)
            _warn_if_longer(calibration, tasks[PROBES].trials)
        longest = max(t.context for t in tasks.get(OWN_PROMPTS, tasks[PROBES]).trials)
        if (settings.prefill_chunk or 0) >= longest:
            raise InputError(
                f"The held-out contexts have at most {longest:,} tokens, so they would test no "
                "chunks. Lower --prefill-chunk, or use longer ones."
            )
        brief = ReplyRules(direct, (), _CALIBRATION_REPLY_TOKENS, "never")
        return cls(Questions(_drop_short("calibration", calibration, settings), brief), tasks)


def default_source(settings: CompressSettings) -> ProbeSource:
    """The probes to use where the run has no detection. They are easy, so most models pass."""
    length = settings.length or _LENGTH
    return read_source(DetectSettings.of(kinds="what", level="easy", lengths=length))


def _graded_tasks(
    settings: CompressSettings, source: ProbeSource, encoder: Encoder
) -> dict[str, Questions]:
    shared = settings.model_dump(include={*FileSettings.model_fields, "trials", "max_new_tokens"})
    names = (PROBES, LITERAL, *settings.tasks) if source.twins() else (PROBES, *settings.tasks)
    task_set, tasks = TaskSet(AblateSettings.of(tasks=names, **shared), source.settings), {}
    for task in (each for each in task_set.workloads(source, encoder) if not each.is_control):
        trials = [*map(_set_context, task.rules.encoder.encode_all(task.probes))]
        tasks[task.name] = Questions(
            _drop_short(task.name, trials, settings), task.rules, task.grade
        )
    return tasks


def _probes_and_prose(
    source: ProbeSource, encoder: Encoder, settings: CompressSettings
) -> list[Probe]:
    """The default calibration: needle questions, half literal, and two on each filler text."""
    probes = source.probes("detection", encoder, settings.calibration_trials)
    if twins := source.twins():
        half = (len(probes) + 1) // 2
        probes[half:] = twins.probes("detection", encoder, len(probes))[half:]
    for probe in _one_per_context(probes):
        sentences = [probe.text[start:end].split() for start, end in sentence_spans(probe.text)]
        middle = sentences[len(sentences) // 8 : len(sentences) * 3 // 4]
        probes.append(_with_question(probe, _SUM_UP))
        if long := [words for words in middle if len(words) > 2 * _CUE_WORDS]:
            cue = " ".join(random.Random(probe.id).choice(long)[:_CUE_WORDS])
            probes.append(_with_question(probe, f'Quote the sentence that begins "{cue}".', cue))
    return probes


def _own_prompts(
    own_prompts: Path | Rows, encoder: Encoder, settings: CompressSettings
) -> tuple[list[Trial], list[Trial]]:
    """The user's prompts, split into calibration and held out. Those on one text stay together."""
    typed: _Typed = {}
    rows = probes_with_rows(own_prompts, settings.reading, partial(_unlabelled, encoder, typed))
    # A log may be huge, so only a sample is tokenised. Some of that will be too short or too long.
    chosen = sampled([*rows], _OVERSAMPLING * (settings.calibration_trials + settings.trials), 0)
    fitting = _that_fit(encoder, [replace(probe, answers=(), rivals=()) for probe in chosen], typed)
    if not fitting:
        raise InputError(f"Every prompt is longer than the model's {encoder.limit} tokens.")
    if len(fitting) < len(chosen):
        warn(
            f"{len(chosen) - len(fitting)} of {len(chosen)} prompts are left out, as they are "
            f"longer than the model's {encoder.limit} tokens."
        )
    trials = _drop_short("--prompts", fitting, settings)
    by_id = {trial.probe.id: trial for trial in trials}
    held_out = split_rows([trial.probe for trial in trials], _HELD_OUT_SHARE, 0)["evaluation"]
    is_held_out = {probe.id for probe in held_out}
    kept = [trial.probe for trial in trials if trial.probe.id not in is_held_out]
    sides = sampled(kept, settings.calibration_trials, 0), sampled(held_out, settings.trials, 0)
    calibration, evaluation = ([by_id[probe.id] for probe in side] for side in sides)
    return calibration, evaluation


def _warn_if_longer(own: Sequence[Trial], probes: Sequence[Trial]) -> None:
    usual, tested = (round(median(trial.context for trial in side)) for side in (own, probes))
    if usual > 2 * tested:
        warn(
            f"Your prompts have about {usual:,} tokens, but accuracy is tested at {tested:,}. "
            "Raise --length, so that the recommendation holds for yours."
        )


def _unlabelled(encoder: Encoder, typed: _Typed, row: dict[str, Any]) -> dict[str, Any]:
    """A row of the user's --prompts as a probe's row, with a dummy answer."""
    # A line of a batch file wraps its request.
    request: Any = next(
        (row[key] for key in ("body", "params") if isinstance(row.get(key), Mapping)), {}
    )
    labels = {name for field in ("answer", "answer_start", "evidence") for name in NAMES[field]}
    row = {k: v for k, v in (row | request).items() if k not in labels and plain(v) is not None}
    named = {name: row.get(name) for name in ("id", "group")} | {"answer": "-"}
    if request and "input" in row:  # OpenAI's Responses API.
        row |= {"messages": row["input"], "system": row.get("instructions") or ""}
    texts = [row[name] for name in NAMES["context"] if name in row]
    is_text = texts and not row.keys() & {*NAMES["question"], "prompt", "input"}
    fields = named | ({"prompt": texts[0]} if is_text else row)
    if not row.keys() & {"messages", "system", "history", "tools"}:
        return {"prompt": ""} | fields  # So that a row without text is asked for a prompt.
    if "messages" in row:
        listed = written_list(plain(row["messages"]), "messages")
        if isinstance(listed, str) and not request:
            raise InputError("`messages` is no list of objects, each with a role and a content.")
        messages = [*as_messages("messages", listed)]
    else:
        text, question = text_and_question(Fields.of(fields, False), fields)
        messages = [
            Message("user", text + (Framing.after.format(question=question) if question else ""))
        ]
    messages[:0] = as_messages("history", written_list(plain(row.get("history")), "history"))
    # A log may end with the reply, which the model is to write itself.
    messages = messages[:-1] if messages and messages[-1].role == "assistant" else messages
    if not any(each.content.strip() for each in messages):
        raise InputError("there is no text for the model to reply to.")
    if (system := Message("system", as_content("system", row.get("system")))).content:
        messages = [system, *messages[messages[0] == system :]]
    tools = written_list(plain(row.get("tools")), "tools")
    prompt, typed[prompt] = chat_prompt(encoder, messages, json.dumps(tools, default=plain))
    return named | {"prompt": prompt}


def _drop_short(name: str, trials: Sequence[Trial], settings: CompressSettings) -> list[Trial]:
    """Drop the trials that fit in the streaming window. They would make any budget look safe."""
    past = [trial for trial in trials if trial.context > settings.sink + settings.recent]
    window = f"every head keeps {settings.sink} + {settings.recent} tokens"
    if not past:
        longest = max((trial.context for trial in trials), default=0)
        raise InputError(
            f"Nothing would be saved on {name}: its contexts have at most {longest} tokens, and "
            f"{window}. Use longer contexts, or lower --sink and --recent."
        )
    if short := len(trials) - len(past):
        warn(f"{name}: {short} of {len(trials)} prompts are left out as too short, since {window}.")
    return past


def _one_per_context(probes: Sequence[Probe]) -> list[Probe]:
    return [*{probe.text: probe for probe in probes if probe.question is not None}.values()]


def _with_question(probe: Probe, question: str, reply: str = "") -> Probe:
    framing = replace(probe.framing, after=Framing.after)
    name = f"{probe.id}: {question}"
    return Probe(name, probe.text, question, (), (), probe.id, reply=reply, framing=framing)


def _that_fit(
    encoder: Encoder, probes: Sequence[Probe], typed: _Typed | None = None
) -> list[Trial]:
    """Encode the probes that are short enough for the model to reply."""

    def encode(probe: Probe) -> Trial:
        trial = encoder.encode(probe)
        if typed and probe.text in typed:
            trial = replace(
                trial, tokens=encoder.tokenise_chat(probe.text, typed[probe.text], "")[1]
            )
        return _set_context(trial)

    trials = (encode(probe) for probe in probes if not encoder.is_far_too_long(probe))
    return [trial for trial in trials if not encoder.limit or len(trial.tokens) < encoder.limit]


def _set_context(trial: Trial) -> Trial:
    """A verbatim prompt has no separate question, so its last tokens are treated as one."""
    return replace(trial, context=trial.context or max(len(trial.tokens) - QUESTION_TOKENS, 0))
