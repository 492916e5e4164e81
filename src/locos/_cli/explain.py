"""locos explain"""

import json
from pathlib import Path
from typing import Annotated

import typer

from locos._cli import common
from locos._cli import options as o
from locos._cli.report import Overwrite
from locos._errors import InputError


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
    answer: Annotated[
        str | None, typer.Option(help="An answer to explain.", show_default="the model's own")
    ] = None,
    k: Annotated[int, typer.Option(min=1, help="How many top heads.")] = 10,
    encoding: o.Encoding = None,
    thinking: o.Thinking = False,
    max_new_tokens: o.MaxNewTokens = None,
    model: o.MovedModel = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    overwrite: Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Answer a question about your own text, and show where the answer came from."""
    from locos._files import write_atomic
    from locos._probes.formats import read_text
    from locos._report.explanation import explanation_html
    from locos._report.formatting import printable
    from locos._run.claiming import is_page, require_replaceable
    from locos._settings import DetectSettings

    require_replaceable(output, is_page, overwrite, [context, target, model])
    text = read_text(context, encoding)
    if not text.strip() or not question.strip():
        raise InputError(f"{'--question' if text.strip() else context} is empty.")
    if answer is not None and not answer.strip():
        raise InputError("--answer is empty. Leave it out, and the model writes one.")
    settings = DetectSettings.of(thinking=thinking, max_new_tokens=max_new_tokens)

    from locos._api import commands

    loading = common.changes(model, device, trust_remote_code) | {
        "revision": revision,
        "dtype": dtype,
    }
    found = commands.explain(target, loading, settings, text, question, k, answer)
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
