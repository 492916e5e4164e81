"""Finding heads, and reading what they do."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from locos._api.editing import HeadLike, query_heads
from locos._detectors import Detector
from locos._errors import InputError, python_call, warn
from locos._experiments import detect as detection
from locos._experiments import explain as explanation
from locos._experiments import trace as tracing
from locos._experiments.roster import Roster
from locos._experiments.runner import Runner
from locos._experiments.sources import OwnRows, fit_further, further_sets, read_source
from locos._explanation import Explanation
from locos._heads import Shape
from locos._model.checks import verified
from locos._presets import preset_named
from locos._probes.files import probes_from_rows
from locos._progress import silent, visible
from locos._scores import Scores
from locos._settings import BUILTIN, DetectSettings
from locos._trace import Trace

DetectorLike = str | Detector | Callable[[Any], Any]
PathLike = str | os.PathLike[str]


@python_call()
def detect(
    model: Any,
    tokenizer: Any,
    probes: PathLike | Iterable[Mapping[str, Any]] = BUILTIN,
    detectors: DetectorLike | Sequence[DetectorLike] | None = None,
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
    fields: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    progress: bool = True,
) -> Scores:
    """Score every head. Returns the first detector's scores; ``scores["wu"]`` gives another's.

    ``probes`` is what ``--probes`` takes, or rows as in a probe file. A detector is a name, a
    function from a view to a score a head, or a ``Detector``. The options are those of
    ``locos detect``, except that only the built-in probes are held out without ``holdout``.
    """
    name = os.fspath(probes) if isinstance(probes, str | os.PathLike) else "rows"
    roster = Roster.of(detectors, lens)
    options = {
        "probes": name,
        "detectors": list(roster.detectors),
        "trials": trials,
        "lengths": lengths,
        "holdout": 0 if holdout is None and name != BUILTIN else holdout,
        "forced": forced,
        "seed": seed,
        "filler": filler,
        "kinds": kinds,
        "level": level,
        "thinking": thinking,
        "max_new_tokens": max_new_tokens,
        "lens": lens,
        "field": [f"{ours}={theirs}" for ours, theirs in (fields or {}).items()],
        "encoding": encoding,
        "skip_bad_rows": skip_bad_rows,
    }
    settings = preset_named(None).detection(options)
    rows = (
        None
        if isinstance(probes, str | os.PathLike)
        else probes_from_rows(probes, settings.reading)
    )
    source = read_source(settings, rows)
    roster.require_suited(settings, source.rows)
    with verified(model) as engine:
        roster.require_fit(engine)
        runner = Runner.of(engine, tokenizer, visible if progress else silent)
        encoder = runner.encoder(thinks=thinking)
        source = source.fitted(encoder)
        further = [fit_further(other, encoder) for other in further_sets(source)]
        found = detection.detect(runner, roster, source, further)
    found.require_scores()
    for warning in found.detection.warnings:
        warn(warning)
    return found.scores(found.detection.detectors[0])


@python_call()
def trace(
    model: Any,
    tokenizer: Any,
    row: Mapping[str, Any],
    heads: Iterable[HeadLike],
    *,
    forced: bool = False,
    thinking: bool = False,
    max_new_tokens: int | None = None,
) -> Trace:
    """The heads' LOCOS scores at each step of one reply, and the tokens that they promote.

    ``row`` is a row of a probe file, or one of ``scores.best_trials(head)``, which is traced
    with the reply that it was scored on.
    """
    if not (chosen := query_heads(heads)):
        raise InputError("A trace needs at least one head.")
    rows = [] if "prompt_tokens" in row else probes_from_rows([row])
    settings = DetectSettings.of(forced=forced, thinking=thinking, max_new_tokens=max_new_tokens)
    with verified(model) as engine:
        for head in chosen:
            engine.anatomy.shape.require(head)
        runner = Runner.of(engine, tokenizer)
        if not rows:
            # A stored trial has no verdict if its answer was supplied.
            forced = forced or row["correct"] is None
            stored = tracing.replay(runner, row, forced=forced)
            return tracing.trace(runner, *stored, chosen, forced=forced)
        rules = runner.with_eos(OwnRows(settings, rows).rules(runner.encoder(thinks=thinking)))
        (trial,) = rules.encoder.encode_all(rows)
        return tracing.trace(runner, rules, trial, None, chosen, forced=forced)


@python_call()
def explain(
    model: Any,
    tokenizer: Any,
    context: str,
    question: str,
    heads: Iterable[HeadLike] | None = None,
    *,
    answer: str | None = None,
    thinking: bool = False,
    max_new_tokens: int | None = None,
) -> Explanation:
    """Answer the question, and show where in the context each answer token came from.

    Give ``heads=scores.top(10)``, or let this one answer choose its own top heads. With
    ``answer``, that is explained in place of the model's own.
    """
    chosen = explanation.TOP_HEADS if heads is None else query_heads(heads)
    if chosen == []:
        raise InputError("An explanation needs at least one head.")
    settings = DetectSettings.of(thinking=thinking, max_new_tokens=max_new_tokens)
    with verified(model) as engine:
        return explanation.explain(engine, tokenizer, settings, context, question, chosen, answer)


def shape_of(model: Any) -> Shape:
    with verified(model) as engine:
        return engine.anatomy.shape
