"""``ablated``, ``scaled`` and ``blinded``: context managers that change the user's own model."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from locos._detect.job import check_stored_scores
from locos._errors import InputError, python_call
from locos._heads import Head, HeadLike, query_heads
from locos._model.blinding import Blinding
from locos._model.checks import verified
from locos._model.edits import Hide, Means, Replace
from locos._model.engine import Engine
from locos._model.intervening import OpenBlock, holding
from locos._model.loading import Source
from locos._model.modules import Layer
from locos._model.replica import memo, memoised_means, moved, tokenizer_key
from locos._model.structure import unwrap
from locos._names import Ablation, Mode, Scope
from locos._options import DetectSettings
from locos._run import migrate, provenance
from locos._run.folder import Run
from locos._run.journal import Journal
from locos._run.provenance import require_same_model
from locos._run.runner import Runner
from locos._run.sources import read_source, stored_source
from locos._text.encoding import private_copy
from locos._text.probe import Probe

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
    if scope == "question":
        raise InputError(
            'A block cannot tell where your question starts, so it has no scope="question". '
            "Read the context before the block, and pass its past_key_values inside it."
        )
    ablation = Ablation(tuple(query_heads(heads)), mode, scope, isolate)
    if ablation.blinds:
        raise InputError("A block cannot tell where your evidence is. Use locos.blinded.")

    def block(engine: Engine, layers: list[Layer]) -> OpenBlock:
        needs_means = ablation.heads and ablation.needs_means
        means = _means(engine, ablation, tokenizer, calibration) if needs_means else None
        return OpenBlock(unwrap(model), layers, Replace.of(ablation, means), scope)

    with _edited(model, ablation.heads, block):
        yield model


@contextmanager
def scaled(model: Any, heads: Iterable[HeadLike], factors: Any) -> Iterator[Any]:
    """Within the block, the output of these heads is multiplied by ``factors``.

    That is one number, or a tensor or list with one for each of ``heads``, in their order. Tensors
    get gradients.
    """
    chosen = query_heads(heads)
    edit = Replace(chosen, factor=_factors(factors, chosen))
    with _edited(model, chosen, lambda _, layers: OpenBlock(unwrap(model), layers, edit)):
        yield model


@contextmanager
def blinded(
    model: Any, heads: Iterable[HeadLike], positions: Iterable[int], start: int = 0
) -> Iterator[Any]:
    """Within the block, from token ``start`` on, these heads cannot see ``positions``.

    Their attention there is zero, and the rest is renormalised. Both arguments count from each
    text's first real token, through its cache and its reply, so padding and beams change nothing.
    """
    hidden = _plain(positions)
    hidden = [*map(_plain, hidden)] if isinstance(hidden, Iterable) else [hidden]
    if not hidden or not all(type(each) is int and each >= 0 for each in (*hidden, _plain(start))):
        raise InputError(
            "positions lists one or more tokens by their index from 0, and start is such an index. "
            "For a boolean mask, give mask.nonzero().flatten()."
        )
    if len(hidden) > 2 and {*hidden} <= {0, 1}:
        raise InputError("positions looks like a mask. Give mask.nonzero().flatten().")
    edit = Hide(query_heads(heads), hidden)

    def block(engine: Engine, layers: list[Layer]) -> Blinding:
        return Blinding(unwrap(model), layers, edit, int(start), fused=engine.hook.fused)

    with _edited(model, edit.heads, block) as blinding:
        yield model
    blinding.warn_if_unused()


@contextmanager
def _edited(
    model: Any, heads: Sequence[Head], make: Callable[[Engine, list[Layer]], OpenBlock]
) -> Iterator[Any]:
    """Check the model and the heads, make a block for the heads' layers, and hold it open."""
    with holding(inner := unwrap(model)):
        with python_call(), verified(model, decodes=False) as engine:
            engine.structure.shape.require(*heads)
            indices = {head.layer for head in heads}
            layers = [layer for layer in engine.structure.layers if layer.index in indices]
            # The checks may have run on a replica of the model. Hook the user's own modules.
            block = make(engine, moved(layers, engine.hook.model, inner))
        with block.open(model):
            yield block


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _factors(given: Any, heads: list[Head]) -> float | Tensor | list[Tensor]:
    value = _plain(given)
    is_list = isinstance(value, list | tuple)
    values = [*map(_plain, value)] if is_list else [value] * len(heads)
    is_finite = (isinstance(x, Real) and math.isfinite(x) for x in (values if is_list else [value]))
    if len(values) != len(heads) or not all(is_finite):
        raise InputError(f"Give one finite factor, or one for each of the {len(heads)} heads.")
    learns = is_list and any(getattr(each, "requires_grad", False) for each in given)
    if len(heads if learns else {*zip(heads, values, strict=True)}) > len({*heads}):
        raise InputError("A head is named twice, with factors that differ or that get gradients.")
    if isinstance(given, Tensor):
        return given
    if learns:
        device = next(each.device for each in given if isinstance(each, Tensor))
        return [x if isinstance(x, Tensor) else torch.tensor(x, device=device) for x in given]
    return torch.tensor(values) if is_list else float(value)


def _means(engine: Engine, ablation: Ablation, tokenizer: Any, calibration: Calibration) -> Means:
    """The means that these arguments of ``ablated`` ask for, memoised for each model."""
    if tokenizer is None:
        tokenizer = _own_tokenizer(engine, ablation.mode)
    tokenizer = private_copy(tokenizer)
    if isinstance(calibration, Mapping) or hasattr(calibration, "columns"):
        raise InputError("calibration takes texts, not a table. Give one column of it.")
    if isinstance(calibration, str) and _is_path(calibration):
        calibration = Path(calibration)
    if isinstance(calibration, os.PathLike):
        run = Run.open(Path(calibration))
        key = ablation.hook_point, tokenizer_key(tokenizer), run.manifest.model_dump_json()
        read = partial(_run_means, engine, ablation, tokenizer, run)
        return memoised_means(engine, key, read)
    texts = [calibration] if isinstance(calibration, str) else calibration
    texts = None if texts is None else tuple(texts)
    if texts is not None and not (texts and all(isinstance(x, str) and x for x in texts)):
        raise InputError("calibration needs at least one text, and no empty one.")
    compute = partial(calibration_means, engine, ablation, tokenizer, texts)
    return memoised_means(engine, (ablation.hook_point, tokenizer_key(tokenizer, texts)), compute)


def _is_path(text: str) -> bool:
    """A single word is taken for a folder, perhaps mistyped, and not for a calibration text."""
    # Unlike Path.exists, this takes a text too long to be a path.
    exists = os.path.exists
    return bool(re.fullmatch(r"[!-~]+", text)) or exists(text)


def _own_tokenizer(engine: Engine, mode: str) -> Any:
    name = engine.hook.model.name_or_path
    remedy = (
        f"{mode} needs a tokenizer for its calibration: pass tokenizer=..., or use a zero mode."
    )
    if not name:
        raise InputError(remedy)
    # The files' times are in the key, so that a tokenizer that is saved anew is loaded anew.
    saved = tuple(sorted((file.name, file.stat().st_mtime_ns) for file in Path(name).glob("*.*")))
    try:
        return memo(engine.memos, ("tokenizer", saved), Source(name).tokenizer)
    except InputError as error:
        raise InputError(remedy) from error


def calibration_means(
    engine: Engine, ablation: Ablation, tokenizer: Any, texts: Sequence[str] | None
) -> Means:
    """The means over the texts, or else over the built-in calibration prompts."""
    runner = Runner.of(engine, tokenizer)
    encoder = replace(runner.encoder(), plain_texts=True)
    if texts is None:
        trials = read_source(DetectSettings()).fitted(encoder).calibration(encoder)
    else:
        probes = [Probe(f"calibration {i}", text, None, (), (), "") for i, text in enumerate(texts)]
        trials = encoder.encode_all(probes)
    return runner.means(trials, ablation)


def _run_means(engine: Engine, ablation: Ablation, tokenizer: Any, run: Run) -> Means:
    """The means that the run's own ablations use. They are computed only if it has none yet."""
    require_same_model(
        run, provenance.model_info(Source(run.manifest.model.name), engine, tokenizer)
    )
    journal = Journal(run.path / "work", read_only=True)
    runner = replace(Runner.of(engine, tokenizer), journal=journal)
    source = stored_source(run)
    if migrate.is_old(run.manifest):
        check_stored_scores(run, runner, source)
    return runner.means(source.calibration(runner.encoder(thinks=run.settings.thinking)), ablation)
