"""The Python interface. A model that is handed in comes back as it was."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from locos._ablation import Ablation, Mode, Scope
from locos._errors import InputError
from locos._experiments import detection, explaining
from locos._experiments.job import load_lens, make_lab
from locos._experiments.material import Material
from locos._experiments.other_sets import add_other_set, require_all_fit
from locos._experiments.pilot import designs_of, run_pilot
from locos._explanation import Explanation
from locos._heads import Head, Shape, as_head
from locos._model.ablation import Means, ablating
from locos._model.checks import verified
from locos._model.engine import Engine
from locos._model.loading import Source
from locos._probes.files import probes_from_rows
from locos._probes.probe import Probe
from locos._progress import silent, visible
from locos._run.work import Work
from locos._scores import Scores
from locos._settings import BUILTIN, DetectSettings

PathLike = str | os.PathLike[str]
HeadLike = Head | tuple[int, int] | str


def detect(
    model: Any,
    tokenizer: Any,
    probes: PathLike | Iterable[Mapping[str, Any]] = BUILTIN,
    detectors: str | Sequence[str] | None = None,
    *,
    trials: int | None = None,
    lengths: int | Sequence[int] | None = None,
    holdout: float | None = None,
    forced: bool = False,
    seed: int = 0,
    filler: PathLike | None = None,
    kinds: str | Sequence[str] | None = None,
    level: str | None = None,
    thinking: bool = False,
    max_new_tokens: int | None = None,
    lens: PathLike | None = None,
    progress: bool = True,
) -> Scores:
    """Score every head. Returns the first detector's scores; ``scores["wu"]`` gives another's.

    ``probes`` is what ``--probes`` takes, or rows as in a probe file. The options are those of
    ``locos detect``, except that only the built-in probes are held out without ``holdout``.
    """
    rows = None if isinstance(probes, str | os.PathLike) else probes_from_rows(probes)
    name = os.fspath(probes) if isinstance(probes, str | os.PathLike) else "rows"
    settings = DetectSettings.of(
        probes=name,
        detectors=detectors,
        trials=trials,
        lengths=lengths,
        holdout=0 if holdout is None and name != BUILTIN else holdout,
        forced=forced,
        seed=seed,
        filler=filler,
        kinds=kinds,
        level=level,
        thinking=thinking,
        max_new_tokens=max_new_tokens,
        lens=lens,
    )
    if rows is not None and any(given is not None for given in (lengths, filler, kinds, level)):
        raise InputError("lengths, filler, kinds and level do not apply to your own probes.")
    material = Material.read(settings) if rows is None else Material(settings, rows=rows)
    others = material.read_others()
    with verified(model) as engine:
        translators = load_lens(settings, engine)
        lab = make_lab(engine, tokenizer, material, Work(), visible if progress else silent)
        require_all_fit(material, others, lab.reader.encoder)
        found = detection.detect(lab, material, run_pilot(lab, material), translators)
        for other in others if found.scores else ():
            add_other_set(found, lab, other, translators)
    found.require_scores()
    for warning in found.summary.warnings:
        warnings.warn(warning, stacklevel=2)
    return replace(next(iter(found.scores.values())), _siblings=found.scores)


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
    ablation = Ablation(tuple(_query_heads(heads)), mode, scope, isolate)
    means = None
    with verified(model) as engine:
        for head in ablation.heads:
            engine.anatomy.shape.require(head)
        if ablation.heads and ablation.needs_means:
            means = _calibrate(engine, ablation, tokenizer, calibration)
    with ablating(engine.anatomy, ablation, means, slice(-1 if scope == "decode" else 0, None)):
        yield model


def explain(
    model: Any,
    tokenizer: Any,
    context: str,
    question: str,
    heads: Iterable[HeadLike] | None = None,
    *,
    thinking: bool = False,
    max_new_tokens: int | None = None,
) -> Explanation:
    """Answer the question, and show where in the context each answer token came from.

    Give ``heads=scores.top(10)``, or let this one answer choose its own top heads.
    """
    chosen = explaining.TOP_HEADS if heads is None else _query_heads(heads)
    if chosen == []:
        raise InputError("An explanation needs at least one head.")
    settings = DetectSettings.of(thinking=thinking, max_new_tokens=max_new_tokens)
    with verified(model) as engine:
        return explaining.explain(engine, tokenizer, settings, context, question, chosen)


def shape_of(model: Any) -> Shape:
    with verified(model) as engine:
        return engine.anatomy.shape


def _query_heads(heads: Iterable[HeadLike]) -> list[Head]:
    if getattr(heads, "is_kv", False):
        raise InputError("These are KV heads. locos.load_heads(path, model) gives query heads.")
    return [as_head(head) for head in ([heads] if isinstance(heads, str | Head) else heads)]


def _calibrate(
    engine: Engine, ablation: Ablation, tokenizer: Any, texts: Iterable[str] | None
) -> Means:
    if tokenizer is None:
        tokenizer = _own_tokenizer(engine.tap.model.name_or_path, ablation.mode)
    material = Material.read(DetectSettings())
    lab = make_lab(engine, tokenizer, material, Work(), silent)
    encoder = lab.reader.encoder
    if texts is None:
        trials = material.calibration(encoder, designs_of(material.settings, []))
    else:
        listed = [texts] if isinstance(texts, str) else list(texts)
        if not listed or not all(listed):
            raise InputError("calibration needs at least one text, and no empty one.")
        probes = [
            Probe(f"calibration {i}", text, None, (), (), "") for i, text in enumerate(listed)
        ]
        trials = encoder.encode_all(probes)
    return lab.means(trials, ablation)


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
