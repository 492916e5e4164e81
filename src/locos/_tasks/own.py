"""A user's file, or rows in memory, as a task. RULER's and LongBench's rows keep their rules."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from locos._errors import warn
from locos._probes.files import Rows, probes_with_rows
from locos._probes.probe import Framing, Probe
from locos._probes.reading import NAMES, ReadOptions
from locos._probes.rows import plain
from locos._tasks.graders import choice, contains, contains_all, named, next_line, overlaps
from locos._tasks.task import Task
from locos._trials.replies import MAX_NEW_TOKENS, Stop


class _Rules(NamedTuple):
    grade: Callable[[str, Probe], bool]
    max_new_tokens: int
    stop: Stop = "never"
    # Follows the question in the chat.
    instruction: str = ""


_PLAIN = _Rules(named, MAX_NEW_TOKENS, "answer")
# A RULER row does not name its task, but its instruction gives it away.
_RULER = {
    "special magic": _Rules(contains_all, 128),
    "variable assignment": _Rules(contains_all, 30),
    "numbered list of words": _Rules(contains_all, 120),
    "coded text": _Rules(contains_all, 50),
    "the given documents": _Rules(contains, 32),
}
_BRIEFLY = "Give only the answer, in as few words as you can."
_SUMMARY = _Rules(overlaps, 512, instruction="Write the summary and nothing else.")
_LONGBENCH = {
    name: rules
    for names, rules in {
        "narrativeqa qasper dureader": _Rules(overlaps, 128, instruction=_BRIEFLY),
        "multifieldqa": _Rules(overlaps, 64, instruction=_BRIEFLY),
        "hotpotqa 2wikimqa musique": _Rules(overlaps, 32, instruction=_BRIEFLY),
        "gov_report qmsum multi_news vcsum": _SUMMARY,
        "passage_count": _Rules(named, 32, instruction="Give only the number."),
        "passage_retrieval": _Rules(
            named,
            32,
            instruction="Which paragraph does this sum up? Give only its label and number.",
        ),
        # With no instruction, the model continues the examples or the code, outside any chat.
        "trec lsht": _Rules(named, 64, "line"),
        "triviaqa": _Rules(overlaps, 32, "line"),
        "samsum": _Rules(overlaps, 128, "line"),
        "lcc repobench-p": _Rules(next_line, 64),
    }.items()
    for name in names.split()
}
_LONGBENCH_V2 = _Rules(choice, 128, instruction="Give only the letter of the right choice.")


def task_of_file(path: Path, options: ReadOptions = ReadOptions()) -> Task:
    return _task(str(path), path, options)


def task_of_rows(name: str, rows: Rows, options: ReadOptions = ReadOptions()) -> Task:
    return _task(name, rows, options)


def _task(name: str, source: Path | Rows, options: ReadOptions) -> Task:
    probes, rules, rows = [], {}, {}
    for probe, row in probes_with_rows(source, options, _as_task).items():
        rules[probe.id] = own = _longbench(row.named) or _ruler(row.named, probe) or _PLAIN
        rows[probe.id] = row.fields
        if own.instruction:
            probe = replace(probe, framing=Framing(after=f"{Framing.after}\n{own.instruction}"))
        probes.append(probe)
    if _SUMMARY in rules.values() or _LONGBENCH["samsum"] in rules.values():
        warn(f"{name}: a summary is seldom simply right. Go by ROUGE-L.")
    return Task(
        name,
        probes,
        lambda reply, probe: rules[probe.id].grade(reply, probe),
        max(own.max_new_tokens for own in rules.values()),
        max((own.stop for own in rules.values()), key=get_args(Stop).index),
        rows,
    )


def _ruler(row: Mapping[str, Any], probe: Probe) -> _Rules | None:
    has_outputs = "outputs" in row and not row.keys() & NAMES["answer"]
    # Copies on the Hub split the prompt into a context and a question.
    if not has_outputs and not row.keys() >= {"task", "answer_prefix", "max_new_tokens"}:
        return None
    instruction = re.search("|".join(_RULER), probe.text[:2000])
    return _RULER[instruction[0] if instruction else "special magic"]


def _longbench(row: Mapping[str, Any]) -> _Rules | None:
    if row.keys() >= {"choice_a", "choice_b", "choice_c", "choice_d", "sub_domain"}:
        return _LONGBENCH_V2
    name = re.sub("(_en|_zh)?(_e)?$", "", str(row.get("dataset")))
    return _LONGBENCH.get(name) if row.keys() >= {"context", "input", "all_classes"} else None


def _as_task(row: dict[str, Any]) -> dict[str, Any]:
    """LongBench leaves the prompt to whoever runs it."""
    rules = _longbench(row)
    if rules is None:
        return row
    if rules is _LONGBENCH_V2:
        choices = (f"({letter}) {row[f'choice_{letter.lower()}']}" for letter in "ABCD")
        return row | {"question": "\n".join([str(row.get("question")), *choices])}
    if rules.instruction:
        counts = rules is _LONGBENCH["passage_count"]
        unasked = "How many different paragraphs are there?" if counts else "What is a summary?"
        return {"question": plain(row["input"]) or unasked} | row
    gap = "" if rules.grade is next_line else "\n"
    prompt = f"{row['context']}{gap}{row['input'] or ''}"
    return row | {"prompt": prompt, "context": None, "distractors": row["all_classes"]}
