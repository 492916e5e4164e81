"""Citing one answer from Python, and a file of them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from locos._citations import Citations
from locos._errors import InputError, python_call
from locos._experiments.cite import Cited, Citer
from locos._experiments.ranks import joined
from locos._experiments.runner import Runner
from locos._experiments.workspace import model_or_run, shared_journal
from locos._model.checks import verified
from locos._probes.queries import Query, QueryRow
from locos._progress import visible
from locos._run.citations import CitationFile
from locos._run.claiming import locked
from locos._run.journal import content_key
from locos._settings import DetectSettings

_IDENTITY = {"weights_hash", "config_hash", "config", "template_hash", "dtype"}


@python_call()
def cite(
    model: Any,
    tokenizer: Any,
    passages: str | Sequence[str],
    question: str,
    answer: str | None = None,
    *,
    precise: bool = False,
    thinking: bool = False,
    max_new_tokens: int | None = None,
) -> Citations:
    """For each sentence of the answer, its sources in the passages and whether they support it.

    Without ``answer``, the model writes one. ``precise`` checks the best sources by hiding each.
    The result is a dict, laid out like a line of ``locos cite``.
    """
    DetectSettings.of(thinking=thinking, max_new_tokens=max_new_tokens)
    try:
        query = Query.of(passages, question, answer)
    except InputError as error:
        raise InputError(f"Cannot cite this: {error}") from None
    with verified(model) as engine:
        (found,) = Citer(Runner.of(engine, tokenizer), precise, thinking, max_new_tokens).cite(
            [query]
        )
    if isinstance(found, InputError):
        raise InputError(f"Cannot cite this: {found}")
    return Citations(found, query.passages, query.question)


def cite_rows(
    target: str,
    loading: Mapping[str, Any],
    rows: Sequence[QueryRow],
    output: CitationFile,
    **options: Any,
) -> list[Cited | InputError]:
    """Each row's citations or fault. ``options`` are a ``Citer``'s."""
    with ExitStack() as stack:
        ranks = stack.enter_context(joined())
        space = replace(model_or_run(target, loading, stack), ranks=ranks, progress=visible)
        if ranks.leads:
            stack.enter_context(locked(output.work))
        ranks.wait()
        if not output.work.is_dir():
            raise InputError(f"This machine does not see {output.work}. Use a shared file system.")
        space.encoder(thinks=False)  # A tokenizer is refused sooner than a model is loaded.
        model = content_key(space.model_info.model_dump(include=_IDENTITY))
        if ranks.leads:
            output.begin()
        citer = Citer(space.runner_on(shared_journal(output.work, ranks)), model=model, **options)
        cited = iter(citer.cite([row.query for row in rows if isinstance(row.query, Query)]))
        return [next(cited) if isinstance(row.query, Query) else row.query for row in rows]
