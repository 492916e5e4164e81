"""The command's entry point: its subcommands, exit statuses and error messages."""

import errno
import os
import sys
import traceback
import warnings
from typing import Annotated, Any, NoReturn

import typer

from locos import __version__
from locos._cli import cite, commands
from locos._errors import InputError, LocosError

_RESUME = "Finished work is kept: the same command carries on."
# The commands that can share their work among torchrun's processes.
_DISTRIBUTED = ("study", "detect", "ablate", "compare", "compress", "cite")

app = typer.Typer(
    help="Find a language model's retrieval heads, prove them by ablation, and put them to use.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    commands.study,
    commands.detect,
    commands.ablate,
    commands.report,
    commands.compare,
    cite.cite,
    cite.explain,
    commands.export,
    commands.compress,
    commands.check,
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
        bool, typer.Option("--debug", help="Show tracebacks. Works with any command.")
    ] = False,
) -> None:
    pass


def main() -> None:
    _limit_openmp_spinning()
    debug = "--debug" in sys.argv
    args = [arg for arg in sys.argv[1:] if arg != "--debug"]
    wants_help = not args or "-h" in args or "--help" in args
    if wants_help or args[0] not in _DISTRIBUTED or "--dry-run" in args:
        if not _is_main_process():
            return
        # Under torchrun, rank 0 does such a command alone and may use every GPU.
        os.environ.pop("TORCHELASTIC_RUN_ID", None)
    # Use rich's panels for help only, so that usage errors are plain text like other errors.
    app.rich_markup_mode = "rich" if wants_help else None
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(args, prog_name="locos")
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


def _is_main_process() -> bool:
    """False for all of torchrun's processes but rank 0."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def _limit_openmp_spinning() -> None:
    """Make idle OpenMP threads spin briefly and then sleep. Call it before torch is imported.

    Long spinning starves the working threads on a busy machine; none at all slows an idle one.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")


def _flush() -> None:
    """Flush stdout now: if that fails at exit, Python prints a raw error and returns 120."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, closed the pipe.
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
    if _is_main_process():
        print(f"Warning: {_escaped(str(message))}", file=sys.stderr)


def _fail(message: str, status: int) -> NoReturn:
    print(_escaped(message), file=sys.stderr)
    sys.exit(status)


def _escaped(message: str) -> str:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    from locos._report.formatting import printable

    return "\n".join(map(printable, message.split("\n")))
