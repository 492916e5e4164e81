"""locos report"""

import json
from pathlib import Path
from typing import Annotated

import typer

from locos._errors import InputError


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PAGE",
            help="The page to write.",
            show_default="report.html in the first RUN",
        ),
    ] = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write each figure as PDF, SVG, PNG and CSV."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Write the results as one HTML page that needs no network."""
    from locos._report import terminal
    from locos._report.figures import write_figures
    from locos._report.page import write_report
    from locos._report.words import count, printable
    from locos._run.folder import Run

    opened = [Run.open(path) for path in runs]
    page = output or runs[0] / "report.html"
    check_targets(page, figures)
    write_report(opened, page)
    files = write_figures(opened, figures) if figures else []
    if as_json:
        results = {"runs": list(map(terminal.as_json, opened))}
        between = {"comparison": terminal.comparison_json(opened)} if len(runs) > 1 else {}
        written = {"page": str(page), "figures": list(map(str, files))}
        typer.echo(json.dumps({**written, **results, **between}))
        return
    for text in filter(None, [*map(terminal.summary, opened), terminal.comparison_summary(opened)]):
        typer.echo(text + "\n")
    typer.echo(printable(f"Report: {page}"))
    if figures:
        typer.echo(printable(f"Figures: {count(len(files), 'file')} in {figures}"))


def check_targets(page: Path, figures: Path | None, flag: str = "-o") -> None:
    if page.is_dir():
        raise InputError(f"{page} is a folder. Give {flag} a file, such as {page / 'report.html'}.")
    if page.exists() and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{page} exists and is not a page. Give {flag} a name that ends in .html.")
    for folder in (*page.parents, *((figures, *figures.parents) if figures else ())):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, so nothing can go in it. Choose another folder.")
