"""The cite job, for ``locos cite`` on a file of rows and ``locos.cite`` on one answer."""

from collections.abc import Sequence
from typing import Any

from locos._cite.records import CitationFile, Citations, Query
from locos._cite.sources import Cited, Citer
from locos._errors import InputError
from locos._options import CiteSettings, takes_options
from locos._run.journal import content_key
from locos._run.outputs import locked
from locos._run.workspace import Workspace, in_memory, shared_journal

_IDENTITY = {"weights_hash", "config_hash", "config", "template_hash", "dtype"}


@takes_options(CiteSettings.options())
def cite(
    model: Any,
    tokenizer: Any,
    passages: str | Sequence[str],
    question: str,
    answer: str | None = None,
    **options: Any,
) -> Citations:
    """For each sentence of the answer, its sources in the passages and whether they support it.

    Without ``answer``, the model writes one. The result is a dict, laid out like a line of
    ``locos cite``.
    """
    settings = CiteSettings.of(**options)
    try:
        query = Query.of(passages, question, answer)
    except InputError as error:
        raise InputError(f"Cannot cite this: {error}") from None
    with in_memory(model, tokenizer) as space:
        (found,) = run_citation(space, settings, [query])
    if isinstance(found, InputError):
        raise InputError(f"Cannot cite this: {found}")
    return Citations(found, query.passages, query.question)


def run_citation(
    space: Workspace,
    settings: CiteSettings,
    queries: Sequence[Query],
    output: CitationFile | None = None,
) -> list[Cited | InputError]:
    """Each query's citations, or its fault. Finished work is kept beside ``output``, to resume."""
    ranks, model = space.ranks, ""
    if output is not None:
        if ranks.leads:
            space.stack.enter_context(locked(output.work))
        ranks.wait()
        if not output.work.is_dir():
            raise InputError(f"This machine does not see {output.work}. Use a shared file system.")
        space.encoder(thinks=False)  # A tokenizer is refused sooner than a model is loaded.
        model = content_key(space.identify_model().model_dump(include=_IDENTITY))
        if ranks.leads:
            output.begin()
        space.journal = shared_journal(output.work, ranks)
    return Citer(space.load_runner(), model=model, **dict(settings)).cite(queries)
