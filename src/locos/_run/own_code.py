"""The user's own detectors, tasks and graders: importing, calling and hashing them.

Only code that the current command names is imported, never code that a run folder names. The user's
functions get copies of their arguments, and their results are checked and copied.
"""

import ast
import inspect
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from locos._errors import InputError
from locos._model.engine import is_out_of_memory
from locos._run.journal import content_key

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def imported(reference: str) -> Any:
    """Import ``package.module:name``. The working directory is searched last."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} names no code. Write package.module:name.")
    # It stays on the path, since the user's code may import more once it runs.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    with reported(f"Cannot import {reference}"):
        return pkgutil.resolve_name(reference)


@contextmanager
def reported(failure: str) -> Iterator[None]:
    """Report the user's error after ``failure``. Out-of-memory passes through, to be retried."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and is_out_of_memory(error):
            raise
        raise InputError(f"{failure}: {type(error).__name__}: {error}") from error


def checked_scores(scores: Any, heads: int) -> Tensor:
    """A float32 copy of what the user's detector returned."""
    if isinstance(_not_async(scores), list | tuple) or hasattr(scores, "shape"):
        scores = torch.as_tensor(scores)
        if scores.shape == (heads,) and not scores.is_complex():
            return scores.detach().to(torch.float32, copy=True)
    gave = f"{scores.dtype} {[*scores.shape]}" if torch.is_tensor(scores) else type(scores).__name__
    raise TypeError(f"it must give a score for each of {heads} heads, and gave {gave}.")


def verdict(grade: Callable[..., Any], reply: str, row: Mapping[str, Any], trial: str) -> bool:
    with reported(f"The grader {getattr(grade, '__name__', grade)} failed on {trial}"):
        given = _not_async(grade(reply, deepcopy(row)))
        value = given.tolist() if hasattr(given, "tolist") else given
        # Truthiness would silently accept 0.3, "wrong" or the None of a forgotten return.
        if value not in (0, 1, [0], [1]):
            raise TypeError(f"it must return True or False, not {given!r}.")
    return value in (1, [1])


def task_rows(reference: str) -> Any:
    """A task's rows. ``reference`` names them, or a function that returns them."""
    named = imported(reference)
    with reported(f"The task {reference} failed"):
        rows = _not_async(named() if callable(named) else named)
        if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
            raise TypeError(f"it must give a list of rows, not {type(rows).__name__}.")
        # A generator may yield the same dictionary each time, with new contents.
        return [*map(deepcopy, rows)] if isinstance(rows, Iterator) else rows


def _not_async(result: Any) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("it is async. Wrap it in a plain function that calls asyncio.run.")
    return result


def code_hash(reference: str, function: Any) -> str:
    """Hash the named module, the function's own module, and the user's files that are imported."""
    name, files = reference.partition(":")[0], []
    for module in (sys.modules[name], inspect.getmodule(function)):
        with suppress(OSError, TypeError):
            files.append(Path(inspect.getfile(module)).resolve(strict=True))  # type: ignore[arg-type]
    package = name.partition(".")[0]
    reached = [*_files_of(name, package)]
    for file in reached:  # Breadth first: the list grows during the loop.
        reached += [new for new in dict.fromkeys(_imports(file, package)) if new not in reached]
    files += [file for file in reached if file not in files and file.stat().st_size]
    return content_key(reference, [file.read_bytes().hex() for file in files])


def _imports(file: Path, package: str) -> Iterator[Path]:
    """The files that ``file`` imports. It is parsed, as imports in functions have not run yet."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import(names):
                    for alias in names:
                        yield from _files_of(alias.name, package)
                case ast.ImportFrom(module, names, level):
                    folder = file.parents[level - 1] if level else None
                    for alias in names:
                        name = f"{module}.{alias.name}" if module else alias.name
                        yield from _files_of(name, package, folder)
                case ast.Call(called, [ast.Constant(str(name))]) if "import" in ast.unparse(called):
                    yield from _files_of(name, package)


def _files_of(name: str, package: str, folder: Path | None = None) -> Iterator[Path]:
    """The files that importing ``name`` would run, found without importing it.

    Installed libraries other than ``package`` are skipped. A relative import starts at ``folder``.
    """
    parts, folders = name.split("."), [folder] if folder else []
    with suppress(ValueError):
        if not folder and parts[0] != "locos" and (spec := find_spec(parts[0])):
            places = spec.submodule_search_locations or (
                [str(spec.origin)] if spec.has_location else []
            )
            folders = [Path(at).parent for at in places if parts[0] == package or _is_own(at)]
    for path in (Path(at, *parts[: n + 1]) for at in folders for n in range(len(parts))):
        files = Path(f"{path}.py"), path / "__init__.py"
        yield from (file.resolve() for file in files if file.is_file())


def _is_own(path: str) -> bool:
    is_installed = {"site-packages", "dist-packages"} & {*Path(path).parts}
    return not (is_installed or Path(path).is_relative_to(sysconfig.get_path("stdlib")))
