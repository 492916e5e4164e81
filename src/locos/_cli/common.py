"""What the commands share: loading lazily, reading named files, and printing."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from locos._heads import Head, Shape
    from locos._model.loading import Source
    from locos._run.folder import Run

_NOT_RECORDED = ("--json", "--debug")


def source(model: str, *options: Any) -> "Source":
    """``options`` are the revision, device, dtype and trust, in that order."""
    from locos._model.loading import Source, quieten

    quieten()
    return Source(model, *options)


def changes(model: str | None, device: str | None, trust: bool) -> dict[str, Any]:
    """How a run's model is to be loaded this time."""
    from locos._model.loading import quieten

    quieten()
    return {"name": model, "device": device, "trust_remote_code": trust}


def command_line(run: Path) -> list[str]:
    """This command as a run records it: the folder is called RUN, since it may move."""
    words = [word for word in sys.argv[1:] if word not in _NOT_RECORDED]
    for at, word in enumerate(words):
        if word in (f"--output={run}", f"-o{run}"):
            words[at : at + 1] = ["-o", "RUN"]
            break
        introduced = words[at - 1] in ("-o", "--output") or words[0] not in ("detect", "study")
        if at and introduced and Path(word) == run:
            words[at] = "RUN"
            break
    return ["locos", *words]


def head_files(
    names: Iterable[str] | None, reserved: Iterable[str], shape: "Shape"
) -> dict[str, list["Head"]]:
    from locos._export.reading import load_heads

    files = (name for name in names or () if name not in reserved and Path(name).exists())
    return {name: load_heads(name, shape) for name in files}


def leads() -> bool:
    """Of the processes that torchrun starts, only the first prints and reports."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def show(run: "Run", summary: Callable[["Run"], str], as_json: bool) -> None:
    from locos._report import terminal

    if leads():
        print(json.dumps(terminal.as_json(run)) if as_json else summary(run))


def refresh_report(run: "Run", *, create: bool = False) -> None:
    """A page that is there must not go stale."""
    page = run.path / "report.html"
    if leads() and (create or page.exists()):
        from locos._report.page import write_report

        write_report([run], page)
        print(f"Report: {page}", file=sys.stderr)
