"""Errors and warnings that are meant for the user."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from traceback import walk_stack

_IN_PYTHON = ContextVar("in_python", default=False)
# Matches a --flag, or a whole command in backticks so that its flags are left alone.
_FLAG = re.compile(r"`locos [^`]*`|(?<![^\s(])--([a-z][a-z-]*)")
# Flags whose Python argument has another name.
_ARGUMENTS = {"field": "fields", "raw-query": "isolate=False"}


class LocosError(Exception):
    """A job could not be done. The command exits with status 1."""


class InputError(LocosError, ValueError):
    """The user's input is wrong. The command exits with status 2."""


class UnsupportedModelError(InputError):
    """The model cannot be measured correctly, so it is not measured at all."""


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into locos."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    ours = takewhile(lambda name: name.startswith(("locos.", "contextlib")), modules)
    message = _for_python(message) if _IN_PYTHON.get() else message
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


@contextmanager
def python_call() -> Iterator[None]:
    """Within this block, errors and warnings name Python arguments instead of command flags."""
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

    # A call from Python has no run folder.
    return re.sub(r"(, | \()in a new run folder\)?", "", _FLAG.sub(argument, message))
