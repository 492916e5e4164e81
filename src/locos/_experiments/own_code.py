"""The user's own detectors, tasks and graders. Only what a command itself names is imported."""

import inspect
import pkgutil
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._run.journal import content_key

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def imported(reference: str) -> Any:
    """What ``package.module:name`` names. The working directory is searched last."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} names no code. Write package.module:name.")
    # It stays there, for what the code imports once it runs.
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot import {reference}: {error}.") from error


def code_hash(reference: str, function: Any) -> str:
    """It changes with the file that is named, and with the one that defines the function."""
    sources = []
    for module in (sys.modules[reference.partition(":")[0]], inspect.getmodule(function)):
        with suppress(OSError, TypeError):
            sources.append(Path(inspect.getfile(module)).read_bytes().hex())  # type: ignore[arg-type]
    return content_key(reference, sources)
