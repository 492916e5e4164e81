"""locos cite and locos explain"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from locos._cli import options as o
from locos._errors import InputError, warn
from locos._options import CiteSettings, ExplainSettings, FileSettings, Options


@o.with_flags
def cite(
    target: Annotated[
        str, typer.Argument(metavar="MODEL|RUN", help="A model, or a run whose model is used.")
    ],
    rows: Annotated[
        Path,
        typer.Argument(
            metavar="ROWS",
            help="A file whose rows have a question, passages and perhaps an answer.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="OUT", help="JSON Lines; unfinished work resumes."),
    ],
    options: Annotated[Options, CiteSettings.options()],
    files: Annotated[Options, FileSettings.options()],
    loading: o.AnyModel,
    html: Annotated[Path | None, typer.Option(metavar="PAGE", help="Also write a page.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Find the sources of each statement in some answers, and whether they support it."""
    from locos._cite.records import (
        CitationFile,
        Query,
        citations_html,
        holds_citations,
        summary,
        totals,
    )
    from locos._cite.rows import read_queries
    from locos._data.files import problem_list
    from locos._files import write_atomic
    from locos._report.formatting import count, printable
    from locos._run.outputs import is_page, require_replaceable

    settings, inputs = CiteSettings.of(**options), (rows, target, loading.get("name"))
    require_replaceable(output, holds_citations, overwrite, inputs)
    if html:
        require_replaceable(
            html, lambda page: is_page(page, "Sources"), overwrite, [*inputs, output]
        )
    out_file = CitationFile(output)
    out_file.require_work_folder()
    reading = FileSettings.of(**files)
    given = read_queries(rows, reading.renamed, reading.encoding)
    if not (queries := [row.query for row in given if isinstance(row.query, Query)]):
        raise InputError(problem_list(str(rows), [(row.place, str(row.query)) for row in given]))

    from locos._cite.job import run_citation
    from locos._run.workspace import model_or_run

    with model_or_run(target, loading) as space:
        found = iter(run_citation(space, settings, queries, out_file))
    if not space.ranks.leads:
        return
    lines, bad = list[dict[str, Any]](), []
    for row in given:
        each = next(found) if isinstance(row.query, Query) else row.query
        if isinstance(each, InputError):
            bad.append((row.place, str(each)))
            each = {"error": f"{row.place}: {each}"}
        lines.append({"id": row.id} | each)
    cited = [line for line in lines if "error" not in line]
    problems = f"Bad rows: {len(bad):,}.\n{problem_list(str(rows), bad)}"
    fails = bad and not (cited and reading.skip_bad_rows)
    require_replaceable(output, holds_citations, overwrite)  # It may have changed meanwhile.
    if fails and len(cited) < out_file.cited_rows():
        raise InputError(
            f"{problems}\n{output} has more cited rows, so it is left as it was. Fix the bad rows."
        )
    if kept := cited if reading.skip_bad_rows else lines:
        out_file.write(kept)
    if html:
        shown = [(row.query, line) for row, line in zip(given, lines, strict=True)]
        write_atomic(html, citations_html(shown))
    if as_json:
        print(json.dumps(totals(lines) | {"output": str(output), "page": html and str(html)}))
    else:
        print(printable(f"Cited {count(len(cited), 'row')}: {output}"))
        print(f"{summary(lines)}.")
        if html:
            print(printable(f"Page: {html}"))
    if fails:
        raise InputError(f"{problems}\nFix them and run this again: the other rows are kept.")
    if bad:
        warn(problems)


@o.with_flags
def explain(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|RUN",
            help="A run, whose top heads are used; or a model, where the answer picks its own.",
        ),
    ],
    context: Annotated[Path, typer.Option(metavar="FILE", help="A text file.")],
    question: Annotated[str, typer.Option(help="What to ask about it.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PAGE", help="The HTML page.")],
    options: Annotated[Options, ExplainSettings.options()],
    loading: o.AnyModel,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Answer a question about your own text, and show where the answer came from."""
    from locos._data.formats import read_text
    from locos._files import write_atomic
    from locos._report.formatting import printable
    from locos._run.outputs import is_page, require_replaceable

    settings = ExplainSettings.of(**options)
    is_ours = partial(is_page, title="Where the answer")
    require_replaceable(output, is_ours, overwrite, [context, target, loading.get("name")])
    text = read_text(context, settings.encoding)
    if not text.strip() or not question.strip():
        raise InputError(f"{'--question' if text.strip() else context} is empty.")
    if settings.answer is not None and not settings.answer.strip():
        raise InputError("--answer is empty. Leave it out, and the model writes one.")

    from locos._cite.explain import explanation_html, run_explanation
    from locos._run.workspace import model_or_run

    with model_or_run(target, loading) as space:
        found = run_explanation(space, settings, text, question)
    write_atomic(output, explanation_html(found))
    names = [str(head) for head in found.heads]
    if as_json:
        result = {"answer": found.answer, "source": found.source_sentence, "span": found.source}
        print(json.dumps(result | {"heads": names, "page": str(output)}))
        return
    print(printable(f"Answer: {found.answer}"))
    print(printable(f"It came most from: {' '.join(found.source_sentence.split())}"))
    print(f"Heads: {', '.join(names)}")
    print(printable(f"Page: {output}"))
