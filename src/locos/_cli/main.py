"""The command's entry point: its subcommands, exit statuses and error messages."""

import errno
import os
import sys
import traceback
import warnings
from typing import Annotated, Any, NoReturn

import typer

from locos._cli import check, cite, report, runs
from locos._errors import InputError, LocosError
from locos._version import __version__

_RESUME = "Finished work is kept: the same command carries on."
# The commands whose work torchrun's processes share.
_SHARED = ("study", "detect", "ablate", "compress", "cite")

app = typer.Typer(
    help="Find a language model's retrieval heads, prove them by ablation, and put them to use.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    runs.study,
    runs.detect,
    runs.ablate,
    report.report,
    cite.cite,
    cite.explain,
    report.export,
    runs.compress,
    check.check,
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"locos {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks. It may stand anywhere.")
    ] = False,
) -> None:
    pass


def main() -> None:
    _spin_briefly()
    debug = "--debug" in sys.argv
    words = [word for word in sys.argv[1:] if word != "--debug"]
    if not (words and words[0] in _SHARED) or {"--dry-run", "-h", "--help"} & set(words):
        if not _leads():
            return
        # The first process runs as if it were alone, and has every GPU.
        os.environ.pop("TORCHELASTIC_RUN_ID", None)
    # Help comes in panels. A usage error, like any other, is a few plain lines.
    app.rich_markup_mode = "rich" if not words or {"-h", "--help"} & set(words) else None
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(words, prog_name="locos")
    except SystemExit as stop:
        # typer turns Ctrl-C into this status.
        if stop.code == 130:
            _fail(f"Interrupted. {_RESUME}", 1)
        _flush()
        raise
    except KeyboardInterrupt:
        _fail(f"Interrupted. {_RESUME}", 1)
    except Exception as error:
        if debug:
            traceback.print_exc()
        _fail(f"Error: {_describe(error)}", 2 if isinstance(error, InputError) else 1)


def _leads() -> bool:
    """Of the processes that torchrun starts, only the first prints."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def _spin_briefly() -> None:
    """OpenMP's idle threads spin. Beside a busy process they then take the cores from the working
    ones; if they sleep at once, waking them slows an idle machine. Read when torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")


def _flush() -> None:
    """Left to Python's own exit, a failure here would be printed raw, with status 120."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader, such as head, has seen enough.
            sys.exit(1)
        _fail(f"Error: {_describe(error)}", 1)


def _describe(error: Exception) -> str:
    if isinstance(error, LocosError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({os.strerror(error.errno)}). Free some space. {_RESUME}"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "Out of memory. Try shorter prompts, --device auto or, if in float32, bfloat16."
    if isinstance(error, OSError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}\nRun again with --debug for the traceback."


def _show_warning(message: Warning | str, *_where: Any, **_more: Any) -> None:
    if _leads():
        print(f"Warning: {_defused(str(message))}", file=sys.stderr)


def _fail(message: str, status: int) -> NoReturn:
    print(_defused(message), file=sys.stderr)
    sys.exit(status)


def _defused(message: str) -> str:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    from locos._report.formatting import printable

    return "\n".join(map(printable, message.split("\n")))
