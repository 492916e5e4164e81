"""locos report"""

import json
from pathlib import Path
from typing import Annotated

import typer

from locos._cli import options as o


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
            show_default="RUN/report.html; for several, comparison.html in the first",
        ),
    ] = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write each figure as PDF, SVG, PNG and CSV."),
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write the results as one HTML page that needs no network."""
    from locos._report import terminal
    from locos._report.figures import write_figures
    from locos._report.formatting import count, printable
    from locos._report.page import write_report
    from locos._run.claiming import is_page, require_replaceable
    from locos._run.folder import Run

    opened = [Run.open(path) for path in runs]
    page = output or runs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    own = runs[0].resolve() / "report.html" if len(runs) == 1 else None
    require_replaceable(page, is_page, overwrite, runs, own=own)
    files = write_figures(opened, figures, overwrite, page) if figures else []
    write_report(opened, page)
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
