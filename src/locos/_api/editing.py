"""Blocks within which a model runs with some of its heads changed."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from locos._ablation import Ablation, Mode, Scope
from locos._errors import InputError, python_call
from locos._experiments.calibration import calibration_means, run_means
from locos._heads import Head, as_head
from locos._model.anatomy import unwrap
from locos._model.checks import verified
from locos._model.edits import Means, Replace
from locos._model.engine import Engine
from locos._model.intervening import intervening
from locos._model.loading import Source
from locos._model.remembering import moved, remembered, remembered_means, tokenizer_key
from locos._model.tracing import holding
from locos._run.folder import Run
from locos._trials.encoding import unshared

HeadLike = Head | tuple[int, int] | str
Calibration = Iterable[str] | str | os.PathLike[str] | None


@contextmanager
def ablated(
    model: Any,
    heads: Iterable[HeadLike],
    mode: Mode = "query-mean",
    *,
    scope: Scope = "all",
    tokenizer: Any = None,
    calibration: Calibration = None,
    isolate: bool = True,
) -> Iterator[Any]:
    """Within the block, the model runs with these heads ablated.

    The mean modes average over ``calibration`` (texts, tokenised as written) or over the
    built-in calibration prompts. Given a run's folder, they take that run's means.
    They use ``tokenizer``, or else the one saved with the model.
    With ``scope="decode"``, the heads are ablated from each prompt's last token on.
    """
    ablation = Ablation(tuple(query_heads(heads)), mode, scope, isolate)

    def edit(engine: Engine) -> Replace:
        wanted = ablation.heads and ablation.needs_means
        means = means_for(engine, ablation, tokenizer, calibration) if wanted else None
        return Replace.of(ablation, means)

    with _edited(model, ablation.heads, edit, scope):
        yield model


@contextmanager
def scaled(model: Any, heads: Iterable[HeadLike], factor: float | Tensor) -> Iterator[Any]:
    """Within the block, the output of these heads is multiplied by ``factor``.

    The factor may be a tensor of no dimensions, which then gets a gradient.
    """
    value = factor.tolist() if isinstance(factor, Tensor) else factor
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"The factor must be one finite number, not {factor!r}.")
    chosen, factor = query_heads(heads), factor if isinstance(factor, Tensor) else float(value)
    with _edited(model, chosen, lambda _: Replace(sorted(set(chosen)), factor=factor)):
        yield model


def query_heads(heads: Iterable[HeadLike]) -> list[Head]:
    if getattr(heads, "is_kv", False):
        raise InputError("These are KV heads. locos.load_heads(path, model) gives query heads.")
    return [as_head(head) for head in ([heads] if isinstance(heads, str | Head) else heads)]


def means_for(
    engine: Engine, ablation: Ablation, tokenizer: Any, calibration: Calibration
) -> Means:
    """The means that these arguments of ``ablated`` ask for, computed once."""
    if tokenizer is None:
        tokenizer = _own_tokenizer(engine, ablation.mode)
    tokenizer = unshared(tokenizer)
    if isinstance(calibration, Mapping) or hasattr(calibration, "columns"):
        raise InputError("calibration takes texts, not a table. Give one column of it.")
    if isinstance(calibration, str) and _is_path(calibration):
        calibration = Path(calibration)
    if isinstance(calibration, os.PathLike):
        run = Run.open(Path(calibration))
        key = ablation.site, tokenizer_key(tokenizer), run.manifest.model_dump_json()
        read = partial(run_means, engine, tokenizer, run.path, ablation)
        return remembered_means(engine, key, read)
    texts = [calibration] if isinstance(calibration, str) else calibration
    texts = None if texts is None else tuple(texts)
    if texts is not None and not (texts and all(isinstance(x, str) and x for x in texts)):
        raise InputError("calibration needs at least one text, and no empty one.")
    compute = partial(calibration_means, engine, ablation, tokenizer, texts)
    return remembered_means(engine, (ablation.site, tokenizer_key(tokenizer, texts)), compute)


def _is_path(text: str) -> bool:
    """One word is a folder's name, perhaps mistyped: nobody calibrates on it."""
    # Unlike Path.exists, this takes a text too long to be a path.
    exists = os.path.exists
    return bool(re.fullmatch(r"[!-~]+", text)) or exists(text)


@contextmanager
def _edited(
    model: Any, heads: Iterable[Head], make: Callable[[Engine], Replace], scope: Scope = "all"
) -> Iterator[None]:
    with holding(inner := unwrap(model)):
        with python_call(), verified(model, decodes=False) as engine:
            for head in heads:
                engine.anatomy.shape.require(head)
            edit = make(engine)
            layers = [layer for layer, _ in edit.sites(engine.anatomy.layers)]
            layers = moved(layers, engine.tap.model, inner)
        with intervening(model, layers, edit, scope):
            yield


def _own_tokenizer(engine: Engine, mode: str) -> Any:
    name = engine.tap.model.name_or_path
    remedy = (
        f"{mode} needs a tokenizer for its calibration: pass tokenizer=..., or use a zero mode."
    )
    if not name:
        raise InputError(remedy)
    saved = tuple(sorted((file.name, file.stat().st_mtime_ns) for file in Path(name).glob("*.*")))
    try:
        return remembered(engine.memory, ("tokenizer", saved), Source(name).tokenizer)
    except InputError as error:
        raise InputError(remedy) from error
