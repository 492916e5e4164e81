"""Putting an export on disk without harming what is already there."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from locos._errors import InputError
from locos._export.formats import CONFIG_FILE, SIGNATURE
from locos._export.reading import load_heads
from locos._files import PARTIAL, write_atomic
from locos._run.folder import MANIFEST, NAMES


def save(path: Path, content: str | Mapping[str, str]) -> None:
    """Write a file, or a folder of files by name."""
    try:
        target = path.resolve()
        spare_runs(path, target)
        if isinstance(content, str):
            _save_file(path, target, content)
        else:
            _save_folder(path, target, content)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def spare_runs(path: Path, target: Path) -> None:
    for run in target.parents:
        if not (run / MANIFEST).is_file():
            continue
        # Some file systems ignore case.
        reserved = target.relative_to(run).parts[0].lower() in NAMES
        if reserved or (target.is_file() and not _holds_heads(target)):
            raise InputError(f"{path} belongs to the run in {run}. Choose another path.")


def _holds_heads(file: Path) -> bool:
    try:
        load_heads(file)
    except InputError:
        return False
    return True


def _save_file(path: Path, target: Path, content: str) -> None:
    if target.exists() and not target.is_file():
        found = "a folder" if target.is_dir() else "not an ordinary file"
        raise InputError(f"{path} is {found}, and this format is one file. Name a file.")
    write_atomic(target, content)


def _save_folder(path: Path, target: Path, files: Mapping[str, str]) -> None:
    if target.exists() and not target.is_dir():
        raise InputError(f"{path} is a file, and this format is a folder. Choose another path.")
    if target.exists() and any(target.iterdir()) and not _is_export(target):
        raise InputError(f"{path} holds files and is not an earlier export. Name a new folder.")
    # Staging inside an existing folder stays on its file system, should it be a mount point.
    beside = target if target.exists() else target.parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL, dir=beside) as scratch:
        staged = Path(scratch) / "export"
        for name, text in files.items():
            write_atomic(staged / name, text)
        if beside != target:
            staged.rename(target)
            return
        # File by file, so that whatever the user has added to the folder stays.
        for name in files:
            (staged / name).replace(target / name)


def _is_export(folder: Path) -> bool:
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(config, dict) and SIGNATURE.items() <= config.items()
