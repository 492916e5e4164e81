"""Turn the fields of the settings classes into typer flags. Also arguments that commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from locos._options import ModelSettings, Option, Options

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a local folder.")]
RunIn = Annotated[Path, typer.Argument(metavar="RUN", help="A folder made by `locos detect`.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace a file that locos did not write.")
]
# The flags for loading a model: one given as an argument, the one that a run records, or either.
NamedModel = Annotated[Options, ModelSettings.options(without="name")]
RunModel = Annotated[Options, ModelSettings.options(without="revision,dtype")]
AnyModel = Annotated[Options, ModelSettings.options()]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each parameter of type ``Annotated[Options, [Option, ...]]`` into its flags.

    The parameter receives a dict of the options that were given. Two parameters may share a flag.
    """
    groups: dict[str, list[Option]] = {}
    flat: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if get_args(parameter.annotation)[0] == Options:
            groups[name] = get_args(parameter.annotation)[1]
            flat |= {_key(option): _parameter(option) for option in groups[name]}
        else:
            flat[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)

    @wraps(command)
    def call(**values: Any) -> None:
        for name, options in groups.items():
            typed = ((option, values[_key(option)]) for option in options)
            # A switch that is given, such as --raw-query, inverts its option's default.
            values[name] = {
                option.name: not option.default if value is True else value
                for option, value in typed
                if value is not None and value is not False
            }
        command(**{name: value for name, value in values.items() if not name.startswith("flag_")})

    call.__signature__ = inspect.Signature([*flat.values()])  # type: ignore[attr-defined]
    call.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    return call


def _flag(option: Option) -> str:
    return option.flag or f"--{option.name.replace('_', '-')}"


def _key(option: Option) -> str:
    """The name of a flag's parameter. The prefix keeps it apart from the command's own."""
    return "flag" + _flag(option)[1:].replace("-", "_")


def _parameter(option: Option) -> inspect.Parameter:
    """typer reads switches, numbers and paths. The settings model parses all else from text."""
    kind = option.type
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    if kind not in (bool, int, float, Path):
        # A column's name may hold a comma, so --field is repeated instead.
        kind = list[str] if option.name == "field" else str
    flag = typer.Option(
        _flag(option),
        help=option.help,
        rich_help_panel=option.panel,
        show_default=option.shown_default or False,
        metavar=option.metavar,
    )
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        _key(option), inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
