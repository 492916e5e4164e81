"""The two computations of a compression study, as units of work in the journal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from locos._experiments.compression.prompts import Questions
from locos._experiments.runner import Runner, reply_key, request_for, typical_reply
from locos._kv import Budget
from locos._model.budgets import compare, fisher_scores
from locos._model.engine import Request
from locos._run.journal import Journal, content_key
from locos._trials.encoding import Trial
from locos._trials.packing import pack

_Records = Iterator[tuple[dict[str, Any], int]]


class Outcome(NamedTuple):
    """One trial under one budget."""

    kl: float
    agreement: float
    tokens: int
    # Empty where the task has no right answer.
    output: str = ""
    ending: str = ""


def calibrate(runner: Runner, questions: Questions, sink: int, recent: int) -> np.ndarray:
    """The Fisher score of every KV head."""
    keys, trials = _fisher_keys(questions, sink, recent), questions.trials
    requests = _requests(runner, questions)

    def work(_pack: int, members: Sequence[int], _conditions: Sequence[str]) -> _Records:
        scores = fisher_scores(runner.engine, [requests[i] for i in members], sink, recent)
        yield dict(zip((keys[i] for i in members), scores, strict=True)), len(members)

    def lacks(index: int, _condition: str) -> bool:
        return not runner.journal.get(keys[index])

    runner.complete("Calibrating", trials, _packs(runner, [questions]), [""], lacks, work)
    return np.mean([runner.journal.get(key) for key in keys], axis=0)


def stored_scores(
    journal: Journal, questions: Questions, sink: int, recent: int
) -> np.ndarray | None:
    stored = [journal.get(key) for key in _fisher_keys(questions, sink, recent)]
    return np.mean(stored, axis=0) if all(stored) else None


def measure(
    runner: Runner, tasks: Sequence[Questions], budgets: Sequence[Budget]
) -> list[dict[Budget, list[Outcome]]]:
    """By task. They are run together, since some of them share their contexts."""
    journal, by_key = runner.journal, {budget_key(budget): budget for budget in budgets}
    asked = [(task, trial) for task in tasks for trial in task.trials]
    keys = [key for task in tasks for key in trial_keys(task)]
    requests = [request for task in tasks for request in _requests(runner, task)]

    def work(_pack: int, members: Sequence[int], lacking: Sequence[str]) -> _Records:
        own, answered = [requests[i] for i in members], [bool(asked[i][0].grade) for i in members]
        found, records = compare(runner.engine, own, [by_key[c] for c in lacking], answered), {}
        for condition, results in zip(lacking, found, strict=True):
            for index, (answer, *divergence) in zip(members, results, strict=True):
                rules, trial = runner.with_eos(asked[index][0].rules), asked[index][1]
                said = (rules.text(trial, answer.tokens), answer.ending) if answer else ()
                records[keys[index] + condition] = [*divergence, *said]
        yield records, len(records)

    def lacks(index: int, condition: str) -> bool:
        return not journal.get(keys[index] + condition)

    trials = [trial for _, trial in asked]
    runner.complete("Compressing", trials, _packs(runner, tasks), [*by_key], lacks, work)
    return [
        {b: [Outcome(*journal.get(key + budget_key(b))) for key in own] for b in budgets}
        for own in map(trial_keys, tasks)
    ]


def trial_keys(questions: Questions) -> list[str]:
    is_graded = questions.grade is not None
    return [
        content_key(reply_key(trial, questions.rules), trial.context, is_graded)
        for trial in questions.trials
    ]


def budget_key(budget: Budget) -> str:
    window = (budget.sink, budget.recent) if budget.streaming else ()
    return content_key("budget", sorted(budget.streaming), window)


def _fisher_keys(questions: Questions, sink: int, recent: int) -> list[str]:
    return [content_key("fisher", key, sink, recent) for key in trial_keys(questions)]


def _requests(runner: Runner, questions: Questions) -> list[Request]:
    rules = runner.with_eos(questions.rules)
    return [replace(request_for(trial, rules), gold=()) for trial in questions.trials]


def _packs(runner: Runner, tasks: Sequence[Questions]) -> list[list[int]]:
    trials: list[Trial] = [trial for task in tasks for trial in task.trials]
    reply = max(typical_reply(task.trials, task.rules) for task in tasks)
    return pack([trial.tokens for trial in trials], runner.room.answering(reply))
