"""``ablated`` and ``scaled``: context managers that change heads of the user's own model."""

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

from torch import Tensor

from locos._detect.job import check_stored_scores
from locos._errors import InputError, python_call
from locos._heads import Head, HeadLike, query_heads
from locos._model.checks import verified
from locos._model.edits import Means, Replace
from locos._model.engine import Engine
from locos._model.intervening import holding, intervening
from locos._model.loading import Source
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

    def edit(engine: Engine) -> Replace:
        needs_means = ablation.heads and ablation.needs_means
        means = _means(engine, ablation, tokenizer, calibration) if needs_means else None
        return Replace.of(ablation, means)

    with _edited(model, ablation.heads, edit, scope):
        yield model


@contextmanager
def scaled(model: Any, heads: Iterable[HeadLike], factor: float | Tensor) -> Iterator[Any]:
    """Within the block, the output of these heads is multiplied by ``factor``.

    The factor may be a scalar tensor, which then gets a gradient.
    """
    value = factor.tolist() if isinstance(factor, Tensor) else factor
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"The factor must be one finite number, not {factor!r}.")
    chosen, factor = query_heads(heads), factor if isinstance(factor, Tensor) else float(value)
    with _edited(model, chosen, lambda _: Replace(sorted(set(chosen)), factor=factor)):
        yield model


@contextmanager
def _edited(
    model: Any, heads: Iterable[Head], make: Callable[[Engine], Replace], scope: Scope = "all"
) -> Iterator[None]:
    """Check the model and the heads, make the edit, and apply it until the block ends."""
    with holding(inner := unwrap(model)):
        with python_call(), verified(model, decodes=False) as engine:
            for head in heads:
                engine.structure.shape.require(head)
            edit = make(engine)
            layers = [layer for layer, _ in edit.hook_points(engine.structure.layers)]
            # The checks may have run on a replica of the model. Hook the user's own modules.
            layers = moved(layers, engine.hook.model, inner)
        with intervening(model, layers, edit, scope):
            yield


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
