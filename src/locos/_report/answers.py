"""The data behind the page's view of intact and ablated answers."""

from collections import defaultdict
from typing import Any

from locos._report.subjects import Subject
from locos._report.words import clipped, mode_name, selection
from locos._run.records import INTACT, TEXT, AblationOutput

# These bound the page's size. The questions shown are the first of each task, not a selection.
_MAX_QUESTIONS = 50
_MAX_ANSWERS = 5000


def answers_data(subject: Subject, runs: int) -> list[dict[str, Any]]:
    """For each task, its questions and their answers under each set of heads."""
    outputs: dict[tuple[str, str, str, int], dict[str, AblationOutput]] = defaultdict(dict)
    intact: dict[str, dict[str, AblationOutput]] = defaultdict(dict)
    for output in sorted(subject.outputs, key=lambda output: output.draw):
        key = (output.task, output.mode, output.heads, output.k)
        by_id = intact[output.task] if output.heads == INTACT else outputs[key]
        by_id.setdefault(output.id, output)
    shown = max(1, min(_MAX_QUESTIONS, _MAX_ANSWERS // (runs * len(outputs) or 1)))
    tasks = []
    for task in dict.fromkeys(
        task for sweep in subject.sweeps for task in sweep.tasks if task != TEXT
    ):
        questions = list(intact[task].values())[:shown]
        conditions = [
            {
                "label": selection(heads, k),
                "mode": mode_name(sweep.mode),
                "leading": heads == sweep.rankings(task)[0],
                "answers": [_answer(by_id.get(question.id)) for question in questions],
            }
            for sweep in subject.sweeps
            for heads in sweep.rankings(task)
            for k in sweep.ks(task, heads)
            if (by_id := outputs.get((task, sweep.mode, heads, k), {}))
        ]
        if questions and conditions:
            tasks.append(
                {
                    "label": task if runs == 1 else f"{subject.label}: {task}",
                    "total": len(intact[task]),
                    "questions": [_question(question) for question in questions],
                    "conditions": conditions,
                }
            )
    return tasks


def _question(output: AblationOutput) -> dict[str, Any]:
    return {
        "evidence": clipped(output.evidence, 300),
        "question": clipped(output.question or "", 200),
        "gold": clipped(output.answer, 100),
        "intact": _answer(output),
    }


def _answer(output: AblationOutput | None) -> tuple[str, bool] | None:
    return (clipped(output.output, 160), output.correct) if output else None
