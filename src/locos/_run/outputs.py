"""Guards for output paths: what may be overwritten, and one process at a time in a folder."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from locos._errors import InputError
from locos._files import PARTIAL, first_bytes
from locos._run.folder import MANIFEST, NAMES, Run

_LOCK = ".lock"
# From the head of base.html, which every page has.
_PAGE_SIGNATURE = b"""script-src 'unsafe-inline'">\n<link rel="icon" href="data:,">\n<title>"""


def require_replaceable(
    path: Path,
    is_ours: Callable[[Path], bool | None],
    overwrite: bool = False,
    inputs: Iterable[str | Path | None] = (),
    *,
    folder: bool = False,
    own: Path | None = None,
) -> None:
    """Refuse an output path that is not writable, or holds something that must not be lost.

    ``is_ours`` tells whether locos wrote what is there. Anything else needs ``overwrite``. Even
    then, the command's ``inputs`` are protected, and so are the files of any run except ``own``.
    """

    def refuse_if(condition: object, fault: str, remedy: str = "") -> None:
        if condition:
            raise InputError(f"{path} {fault}. Choose another path{remedy}.")

    target = Path(os.path.realpath(path))
    # If the path is a symlink, check both where it is and where it leads.
    for place in (Path(os.path.realpath(path.parent), path.name), target):
        for run in filter(_is_run, place.parents if place != own else ()):
            # Some file systems ignore case.
            refuse_if(place.relative_to(run).parts[0].lower() in NAMES, f"belongs to the run {run}")

    exists = path.exists() or target.is_symlink()
    refuse_if(exists and folder and not path.is_dir(), "is not a folder")
    refuse_if(path.is_dir() and not folder, "is a folder, and this output is one file")
    refuse_if(exists and not (folder or path.is_file()), "is not an ordinary file")
    parent = target if path.is_dir() else next(filter(os.path.lexists, target.parents))
    refuse_if(not parent.is_dir(), f"cannot be written, as {parent} is a file")
    refuse_if(not os.access(parent, os.W_OK), f"cannot be written, as {parent} is read-only")

    entries = [e for e in target.glob("*") if e.suffix != PARTIAL] if folder else [target]
    at_risk = [entry for entry in entries if entry.exists()]
    foreign = bool(at_risk) and (folder or target.stat().st_size > 0) and not is_ours(target)
    read = [Path(each) for each in inputs if each]
    # A run's own files were checked above. As an input, it stands for its model's folder.
    read = [Path(Run.open(each).manifest.model.name) if _is_run(each) else each for each in read]
    if foreign:
        read += [file for each in read for file in each.glob("*")]
    is_input = any(each.exists() and each.samefile(entry) for each in read for entry in at_risk)
    refuse_if(is_input or any(each.resolve() == target for each in read), "is used by this command")

    if not overwrite:
        remedy = ", or give --overwrite (in Python, overwrite=True)"
        refuse_if(foreign, "exists, and locos did not write it as this kind of output", remedy)
        writable = all(e.stat().st_mode & 0o222 and os.access(e, os.W_OK) for e in at_risk)
        refuse_if(not writable, "holds read-only files" if folder else "is read-only", remedy)


def is_page(file: Path, title: str = "Retrieval heads") -> bool:
    """Whether it is an HTML page that locos wrote, with a title that starts with ``title``."""
    return _PAGE_SIGNATURE + title.encode() in first_bytes(file)


def _is_run(folder: Path) -> bool:
    return b'"format_version"' in first_bytes(folder / MANIFEST)


def locked_run(path: Path) -> AbstractContextManager[None]:
    """Lock a run's folder, which must be new, empty or a run already."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Choose a new or empty folder for the run.")
    if (path / MANIFEST).exists():
        Run.open(path)  # Raises for a run.json that is not ours, before the folder is touched.
    elif path.exists() and any(map(_is_content, path.iterdir())):
        raise InputError(f"{path} is not empty and is not a locos run. Choose another folder.")
    return locked(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a folder and delete what a crash left half written. Removes a new one if left empty."""
    is_new = not path.exists()
    lock = FileLock(path / _LOCK, blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another locos process is working on {path}. Wait for it, or choose another folder.\n"
            f"On a file system without flock, a killed job leaves {path / _LOCK}: delete it."
        ) from None
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error
    except OSError as error:
        if error.errno != errno.ENOLCK:
            raise
        raise InputError(
            f"The file system of {path} gives no locks, as on NFS without its lock service. Put "
            "the run on another, or mount this one with local_lock=flock."
        ) from error
    try:
        for torn in path.rglob(f".*{PARTIAL}"):
            if torn.is_file():
                torn.unlink()
        yield
    finally:
        lock.release()
        if is_new and not any(map(_is_content, path.iterdir())):
            with suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


def _is_content(entry: Path) -> bool:
    return entry.name not in (_LOCK, f".{MANIFEST}{PARTIAL}")
