"""Tracing one answer back to its context, with no evidence marked."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from locos._cite.explanation import Explanation
from locos._cite.queries import Query
from locos._cite.statements import Tokenised, tokenised
from locos._errors import InputError, LocosError, warn
from locos._heads import Head, HeadLike, query_heads
from locos._model.engine import Engine
from locos._model.observing import Capture, Rows, observe
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._options import DetectSettings, ExplainSettings, takes_options
from locos._run.records import is_cut
from locos._run.runner import Runner, request_for
from locos._run.scores import select
from locos._run.workspace import Workspace, in_memory
from locos._text.probe import Span
from locos._text.replies import MAX_NEW_TOKENS, Reply, ReplyRules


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
    return explain_answer(space.load_engine(), tokenizer, replying, *asked)


TOP_HEADS = 10


@dataclass(frozen=True)
class _Sentences:
    spans: list[Span]
    # The prompt positions of the context's tokens, and the sentence that each belongs to.
    positions: Tensor
    owners: Tensor

    @classmethod
    def of(cls, text: Tokenised) -> "_Sentences":
        owners = [index for index, each in enumerate(text.sentences) for _ in each.positions]
        positions = [at for each in text.sentences for at in each.positions]
        return cls([s.span for s in text.sentences], torch.tensor(positions), torch.tensor(owners))

    def contrast(self, phi: Tensor) -> Tensor:
        """LOCOS's contrast with each sentence as the needle: [..., tokens] -> [..., sentences]."""
        # Position 0 draws attention whatever it holds.
        phi = phi * (self.positions > 0)
        inside = phi.new_zeros(*phi.shape[:-1], len(self.spans)).index_add(-1, self.owners, phi)
        n = self.owners.bincount(minlength=len(self.spans))
        return inside - n / (len(self.owners) - n).clamp(min=1) * (phi.sum(-1, True) - inside)

    def source(self, phi: Tensor) -> Span:
        return self.spans[int(self.contrast(phi.sum((0, 1))).argmax())]


def explain_answer(
    engine: Engine,
    tokenizer: Any,
    settings: DetectSettings,
    context: str,
    question: str,
    heads: Sequence[Head] | int = TOP_HEADS,
    answer: str | None = None,
) -> Explanation:
    """Given a number for ``heads``, take those that most single out a sentence for this answer."""
    if not (isinstance(context, str) and isinstance(question, str)):
        raise InputError(
            "The context and the question must each be one text. Join several passages with "
            '"\\n\\n".join(passages).'
        )
    if not context.strip() or not question.strip():
        raise InputError("An explanation needs a context and a question; one of them is empty.")
    runner, shape = Runner.of(engine, tokenizer), engine.structure.shape
    encoder = runner.encoder(thinks=settings.thinking and answer is None)
    rules = runner.with_eos(
        ReplyRules(encoder, (), settings.max_new_tokens or MAX_NEW_TOKENS, "answer")
    )
    for head in () if isinstance(heads, int) else heads:
        shape.require(head)
    try:
        text = tokenised(encoder, Query.of(context, question, answer))
    except InputError as error:
        raise InputError(f"Cannot explain this: {error}") from None
    sentences, store = _Sentences.of(text), engine.store()
    branch, fed, reply = _given(store, text) if answer else _written(engine, store, text, rules)
    if not (steps := reply.steps((0, len(reply.text)))):
        raise LocosError("The model gave an empty answer, so there is nothing to explain.")

    def capture(read: Callable[[int, Tensor, Tensor], None]) -> None:
        def on_context(rows: Rows) -> None:
            phi, alpha = (
                t.cpu()[:, steps][..., sentences.positions] for t in (rows.phi(), rows.alpha)
            )
            read(rows.layer.index, phi, alpha)

        observe(engine, store, [Capture(branch, fed, reply.tokens, on_context)])

    if isinstance(heads, int):
        peaks: list[Tensor] = []
        capture(lambda _layer, phi, _alpha: peaks.append(sentences.contrast(phi.sum(1)).amax(-1)))
        order = torch.cat(peaks).argsort(descending=True, stable=True)
        heads = [shape.heads[index] for index in order[:heads].tolist()]
    chosen = list(dict.fromkeys(heads))
    kept: dict[Head, Tensor] = {}
    capture(
        lambda layer, phi, alpha: kept.update(
            {h: torch.stack([phi[h.head], alpha[h.head]]) for h in chosen if h.layer == layer}
        )
    )
    phi, alpha = torch.stack([kept[head] for head in chosen], dim=1)
    ends = [0, *(reply.spans[step][1] for step in steps)]
    return Explanation(
        context=context,
        question=question,
        answer=reply.text,
        answer_tokens=[reply.text[start:end] for start, end in pairwise(ends)],
        spans=text.spans,
        heads=chosen,
        phi=phi.numpy(),
        attention=alpha.numpy(),
        source=sentences.source(phi),
        source_by_attention=sentences.source(alpha),
    )


def _given(store: PrefixCache, text: Tokenised) -> tuple[Prefix, Sequence[int], Reply]:
    """The prompt but for its last token, the rows that predict the answer, and the answer."""
    tokens, start = text.trial.tokens, text.answer_start
    reply = Reply(text.query.answer or "", 0, list(tokens[start:]), text.answer_spans)
    return store.prefill([tokens[: start - 1]])[0], tokens[start - 1 : -1], reply


def _written(
    engine: Engine, store: PrefixCache, text: Tokenised, rules: ReplyRules
) -> tuple[Prefix, Sequence[int], Reply]:
    """As ``_given``, for the model's own answer. The prefix holds its thinking too."""
    batch = next(engine.read([request_for(text.trial, rules)], store))
    (answer,) = batch.answer()
    if is_cut(answer.ending):
        warn("The answer was cut at the token limit. Raise --max-new-tokens.")
    reply, fed = rules.parse(text.trial, answer.tokens), [text.trial.tokens[-1], *answer.tokens]
    branch = store.advance(batch.roots[0], fed[: reply.thought])
    return branch, fed[reply.thought :][: len(reply.tokens)], reply
