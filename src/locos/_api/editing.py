"""Blocks within which a model runs with some of its heads changed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from locos._ablation import Ablation, Mode, Scope
from locos._errors import InputError
from locos._experiments.calibration import calibration_means
from locos._heads import Head, as_head
from locos._model.ablation import ablating
from locos._model.checks import verified
from locos._model.loading import Source
from locos._model.remembering import remembered_means, tokenizer_key

HeadLike = Head | tuple[int, int] | str


@contextmanager
def ablated(
    model: Any,
    heads: Iterable[HeadLike],
    mode: Mode = "query-mean",
    *,
    scope: Scope = "all",
    tokenizer: Any = None,
    calibration: Iterable[str] | None = None,
    isolate: bool = True,
) -> Iterator[Any]:
    """Within the block, the model runs with these heads ablated.

    The mean modes average over ``calibration`` (texts, tokenised as written) or over the
    built-in calibration prompts. They use ``tokenizer``, or else the one saved with the model.
    With ``scope="decode"``, only the last position of each forward call is ablated.
    """
    ablation = Ablation(tuple(query_heads(heads)), mode, scope, isolate)
    means = None
    with verified(model) as engine:
        for head in ablation.heads:
            engine.anatomy.shape.require(head)
        if ablation.heads and ablation.needs_means:
            if tokenizer is None:
                tokenizer = _own_tokenizer(engine.tap.model.name_or_path, ablation.mode)
            texts = [calibration] if isinstance(calibration, str) else calibration
            texts = None if texts is None else tuple(texts)
            key = ablation.mode, isolate, texts, tokenizer_key(tokenizer, texts)
            compute = partial(calibration_means, engine, ablation, tokenizer, texts)
            means = remembered_means(engine, key, compute)
    with ablating(engine.anatomy, ablation, means, slice(-1 if scope == "decode" else 0, None)):
        yield model


def query_heads(heads: Iterable[HeadLike]) -> list[Head]:
    if getattr(heads, "is_kv", False):
        raise InputError("These are KV heads. locos.load_heads(path, model) gives query heads.")
    return [as_head(head) for head in ([heads] if isinstance(heads, str | Head) else heads)]


def _own_tokenizer(name: str | None, mode: str) -> Any:
    remedy = (
        f"{mode} needs a tokenizer for its calibration: pass tokenizer=..., or use a zero mode."
    )
    if not name:
        raise InputError(remedy)
    try:
        return Source(name).tokenizer()
    except InputError as error:
        raise InputError(remedy) from error
