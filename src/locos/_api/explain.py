"""Reading what heads do on one reply: the explain job, and ``locos.trace``."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from locos._api.editing import HeadLike, query_heads
from locos._errors import InputError, python_call
from locos._experiments import explain as explanation
from locos._experiments import trace as tracing
from locos._experiments.runner import Runner
from locos._experiments.sources import OwnRows
from locos._experiments.workspace import Workspace, in_memory
from locos._explanation import Explanation
from locos._heads import Head
from locos._model.checks import verified
from locos._probes.files import probes_from_rows
from locos._selection import select
from locos._settings import DetectSettings, ExplainSettings, takes_options
from locos._trace import Trace


@takes_options(ExplainSettings.options(without="k,encoding"))
def explain(
    model: Any,
    tokenizer: Any,
    context: str,
    question: str,
    heads: Iterable[HeadLike] | None = None,
    **options: Any,
) -> Explanation:
    """Answer the question, and show where in the context each answer token came from.

    Give ``heads=scores.top(10)``, or let this one answer choose its own top heads.
    """
    chosen = None if heads is None else query_heads(heads)
    if chosen == []:
        raise InputError("An explanation needs at least one head.")
    with in_memory(model, tokenizer) as space:
        return run_explanation(space, ExplainSettings.of(**options), context, question, chosen)


def run_explanation(
    space: Workspace,
    settings: ExplainSettings,
    context: str,
    question: str,
    heads: Sequence[Head] | None = None,
) -> Explanation:
    """Without ``heads``, a run's top k are used. With no run either, the answer picks its own."""
    if heads is None and (run := space.found):
        scores = run.scores(run.main_detector)
        heads = select(scores, min(settings.k, len(scores.values)), None, significant=False).heads
    tokenizer = space.load_tokenizer()
    if space.found:
        space.identify_model()
    replying = DetectSettings.of(thinking=settings.thinking, max_new_tokens=settings.max_new_tokens)
    asked = context, question, heads or settings.k, settings.answer
    return explanation.explain(space.load_engine(), tokenizer, replying, *asked)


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
