"""What the commands share: loading a model lazily, and recording the command."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from locos._secrets import without_server

if TYPE_CHECKING:
    from locos._model.loading import Source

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
    words = without_server([word for word in sys.argv[1:] if word not in _NOT_RECORDED])
    for at, word in enumerate(words):
        if word in (f"--output={run}", f"-o{run}"):
            words[at : at + 1] = ["-o", "RUN"]
            break
        introduced = words[at - 1] in ("-o", "--output") or words[0] not in ("detect", "study")
        if at and introduced and Path(word) == run:
            words[at] = "RUN"
            break
    return ["locos", *words]


def leads() -> bool:
    """Of the processes that torchrun starts, only the first prints and reports."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"
