"""Making sure that a folder is ours to write, and that it holds this run and no other."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from locos._errors import InputError
from locos._files import PARTIAL
from locos._run.folder import MANIFEST, Run
from locos._run.records import ModelInfo

_LOCK = ".lock"


@contextmanager
def claimed(path: Path) -> Iterator[Run | None]:
    """Hold a new, empty or run folder for this process; gives the run if there is one."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Choose a new or empty folder for the run.")
    if (path / MANIFEST).exists():
        Run.open(path)
    elif path.exists() and any(map(_is_content, path.iterdir())):
        raise InputError(f"{path} is not empty and is not a locos run. Choose another folder.")
    with locked(path):
        yield Run.open(path) if (path / MANIFEST).exists() else None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a folder for this process. A new one that stays empty is removed again."""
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


def require_same(run: Run, stored: dict[str, object], asked: dict[str, object]) -> None:
    differences = [
        f"  {name}: the run has {_shown(stored.get(name))}, this command {_shown(value)}"
        for name, value in asked.items()
        if stored.get(name) != value
    ]
    if differences:
        raise InputError(
            "\n".join([f"{run.path} holds another run.", *differences])
            + "\nRepeat its settings to carry on, or choose another folder."
        )


def require_same_model(run: Run, model: ModelInfo) -> None:
    """The name may differ: a model is its weights, wherever they lie."""

    # A setting that only one side has came or went with a release of transformers.
    settings = sorted(run.manifest.model.config.keys() & model.config.keys())

    def identity(info: ModelInfo) -> dict[str, object]:
        return {
            **{f"model config, {name}": info.config[name] for name in settings},
            "--dtype": info.dtype,
            "model weights": info.weights_hash,
            "model config": info.config_hash,
            "tokenizer and chat template": info.template_hash,
        }

    stored, asked = identity(run.manifest.model), identity(model)
    if stored != asked:
        stored["model"], asked["model"] = run.manifest.model.name, model.name
    require_same(run, stored, asked)


def _shown(value: object) -> str:
    """A setting as the user would type it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "the default"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_content(entry: Path) -> bool:
    return entry.name not in (_LOCK, f".{MANIFEST}{PARTIAL}")
