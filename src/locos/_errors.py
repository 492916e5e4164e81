"""Errors and warnings that are meant for the user."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IN_PYTHON = ContextVar("in_python", default=False)
# A whole command stands in backticks, and stays as it is.
_FLAG = re.compile(r"`locos [^`]*`|(?<![^\s(])--([a-z][a-z-]*)")
_ARGUMENTS = {"field": "fields", "raw-query": "isolate=False"}


class LocosError(Exception):
    """A job could not be done. The command exits with status 1."""


class InputError(LocosError, ValueError):
    """The user's input is wrong. The command exits with status 2."""


class UnsupportedModelError(InputError):
    """The model cannot be measured correctly, so it is not measured at all."""


def warn(message: str) -> None:
    warnings.warn(_for_python(message) if _IN_PYTHON.get() else message, stacklevel=2)


@contextmanager
def python_call() -> Iterator[None]:
    """Messages are written for the command. Within this, they name arguments instead of flags."""
    outer = _IN_PYTHON.set(True)
    try:
        yield
    except LocosError as error:
        error.args = (_for_python(str(error)),)
        raise
    finally:
        _IN_PYTHON.reset(outer)


def _for_python(message: str) -> str:
    def argument(flag: re.Match[str]) -> str:
        return _ARGUMENTS.get(flag[1], flag[1].replace("-", "_")) if flag[1] else flag[0]

    return re.sub(r"(, | \()in a new run folder\)?", "", _FLAG.sub(argument, message))
