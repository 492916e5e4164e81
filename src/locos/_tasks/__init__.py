"""Question sets that ablated models are graded on. A task is one loader and one grader."""

from locos._errors import InputError
from locos._probes.hub import Spec
from locos._tasks import parametric, reading
from locos._tasks.own import task_of_file, task_of_rows
from locos._tasks.task import Task

__all__ = ["NAMES", "Task", "is_task", "load_task", "task_of_file", "task_of_rows"]

_LOADERS = parametric.LOADERS | reading.LOADERS
NAMES = tuple(_LOADERS)


def is_task(spec: str) -> bool:
    return Spec.family_of(spec) in _LOADERS


def load_task(spec: str, trials: int | None, seed: int) -> Task:
    """Asking for more trials keeps the earlier ones, up to all that the task has."""
    if not is_task(spec):
        raise InputError(f"There is no task {spec}. Use one of {', '.join(_LOADERS)}.")
    if trials is not None and trials < 1:
        raise InputError(f"A task cannot have {trials} trials. Ask for 1 or more.")
    parsed = Spec.parse(spec)
    return _LOADERS[parsed.family](parsed, trials, seed)
