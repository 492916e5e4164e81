"""locos explain"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from locos._cli import options as o
from locos._errors import InputError
from locos._settings import ExplainSettings, Options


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
    from locos._files import write_atomic
    from locos._probes.formats import read_text
    from locos._report.explanation import explanation_html
    from locos._report.formatting import printable
    from locos._run.claiming import is_page, require_replaceable

    settings = ExplainSettings.of(**options)
    is_ours = partial(is_page, title="Where the answer")
    require_replaceable(output, is_ours, overwrite, [context, target, loading.get("name")])
    text = read_text(context, settings.encoding)
    if not text.strip() or not question.strip():
        raise InputError(f"{'--question' if text.strip() else context} is empty.")
    if settings.answer is not None and not settings.answer.strip():
        raise InputError("--answer is empty. Leave it out, and the model writes one.")

    from locos._api.explain import run_explanation
    from locos._experiments.workspace import model_or_run
    from locos._model.loading import quieten

    quieten()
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
