"""A user's file, or rows in memory, as a task."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from locos._probes.files import probes_from_rows, read_probes
from locos._probes.probe import Probe
from locos._probes.reading import ReadOptions
from locos._tasks.task import Task
from locos._trials.grading import is_correct
from locos._trials.replies import MAX_NEW_TOKENS


def task_of_file(path: Path, options: ReadOptions = ReadOptions()) -> Task:
    return Task(str(path), read_probes(path, options), _named, MAX_NEW_TOKENS, multiline=False)


def task_of_rows(name: str, rows: Iterable[Mapping[str, Any]]) -> Task:
    rows = list(rows)
    probes = probes_from_rows(rows)
    by_id = {probe.id: row for probe, row in zip(probes, rows, strict=False)}
    return Task(name, probes, _named, MAX_NEW_TOKENS, multiline=False, rows=by_id)


def _named(reply: str, probe: Probe) -> bool:
    return is_correct(reply, probe.answers, probe.rivals)
