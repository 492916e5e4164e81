"""Finding heads, and reading what they do."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from locos._api.editing import HeadLike, query_heads
from locos._errors import InputError
from locos._experiments import detection, explaining
from locos._experiments.job import load_lens, make_lab
from locos._experiments.material import Material
from locos._experiments.other_sets import add_other_set, require_all_fit
from locos._experiments.pilot import run_pilot
from locos._explanation import Explanation
from locos._heads import Shape
from locos._model.checks import verified
from locos._probes.files import probes_from_rows
from locos._progress import silent, visible
from locos._run.work import Work
from locos._scores import Scores
from locos._settings import BUILTIN, DetectSettings

PathLike = str | os.PathLike[str]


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
    chosen = explaining.TOP_HEADS if heads is None else query_heads(heads)
    if chosen == []:
        raise InputError("An explanation needs at least one head.")
    settings = DetectSettings.of(thinking=thinking, max_new_tokens=max_new_tokens)
    with verified(model) as engine:
        return explaining.explain(engine, tokenizer, settings, context, question, chosen)


def shape_of(model: Any) -> Shape:
    with verified(model) as engine:
        return engine.anatomy.shape
