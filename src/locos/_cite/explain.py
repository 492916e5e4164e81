"""The explain job: what each token of a context added to each token of an answer, and its page.

Unlike a citation, it shows only the direct effect, phi, of a few heads, and needs no gradients.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor

from locos._cite.prompt import Tokenised, tokenised
from locos._cite.records import Query
from locos._errors import InputError, LocosError, warn
from locos._heads import Head, HeadLike, query_heads
from locos._model.engine import Engine
from locos._model.observing import Capture, Rows
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._options import ExplainSettings, takes_options
from locos._report.formatting import framed, render
from locos._run.records import is_cut
from locos._run.runner import Runner, request_for
from locos._run.scores import select
from locos._run.workspace import Workspace, in_memory
from locos._text.probe import Span
from locos._text.replies import MAX_NEW_TOKENS, Reply, ReplyRules


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """A model's answer, and how much each token of the context added to each of its tokens."""

    context: str
    question: str
    answer: str
    # Joined, they give the answer. A split character goes to the first of its tokens.
    answer_tokens: list[str]
    # Character offsets into context, one pair for each of its tokens, in order.
    spans: list[tuple[int, int]]
    # The top heads, best first.
    heads: list[Head]
    # Both [heads, answer tokens, context tokens].
    phi: np.ndarray
    attention: np.ndarray
    # The sentence that the answer most came from, as character offsets into context.
    source: tuple[int, int]
    source_by_attention: tuple[int, int]

    @property
    def source_sentence(self) -> str:
        """The sentence of the context that the answer most came from."""
        return self.context[slice(*self.source)]

    def to_table(self) -> list[dict[str, str | float]]:
        """A row for each answer token and context token; ``pandas.DataFrame`` takes it as it is.

        ``phi`` is summed over the top heads, and ``attention`` is their mean.
        """
        phi, attention = self.phi.sum(axis=0), self.attention.mean(axis=0)
        return [
            {
                "step": step,
                "answer_token": answer_token,
                "token": self.context[start:end],
                "start": start,
                "end": end,
                "phi": float(phi[step, position]),
                "attention": float(attention[step, position]),
            }
            for step, answer_token in enumerate(self.answer_tokens)
            for position, (start, end) in enumerate(self.spans)
        ]

    def __repr__(self) -> str:
        answer, source = (
            text if len(text) <= 80 else f"{text[:79]}…"
            for text in (self.answer, self.source_sentence)
        )
        return f"<Explanation: {answer!r}, most from {source!r}>"

    def _repr_html_(self) -> str:
        return framed(explanation_html(self), "Where the answer came from")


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
    """Without ``heads``, take a run's top k, or else the k that most single out one sentence."""
    if not (isinstance(context, str) and isinstance(question, str)):
        raise InputError(
            "The context and the question must each be one text. Join several passages with "
            '"\\n\\n".join(passages).'
        )
    if not context.strip() or not question.strip():
        raise InputError("An explanation needs a context and a question; one of them is empty.")
    if heads is None and (run := space.found):
        scores = run.scores(run.main_detector)
        heads = select(scores, min(settings.k, len(scores.values)), None, significant=False).heads
    tokenizer = space.load_tokenizer()
    if space.found:
        space.identify_model()  # Refuses a model other than the run's.
    engine = space.load_engine()
    runner, shape = Runner.of(engine, tokenizer), engine.structure.shape
    encoder = runner.encoder(thinks=settings.thinking and settings.answer is None)
    rules = runner.with_eos(
        ReplyRules(encoder, (), settings.max_new_tokens or MAX_NEW_TOKENS, "answer")
    )
    shape.require(*heads or ())
    try:
        text = tokenised(encoder, Query.of(context, question, settings.answer))
    except InputError as error:
        raise InputError(f"Cannot explain this: {error}") from None
    cache = engine.prefix_cache()
    prefix, fed, reply = _read_or_write_answer(engine, cache, text, rules)
    if not (steps := reply.steps((0, len(reply.text)))):
        raise LocosError("The model gave an empty answer, so there is nothing to explain.")
    positions = torch.tensor([at for sentence in text.sentences for at in sentence.positions])
    sentence_of = torch.tensor([i for i, each in enumerate(text.sentences) for _ in each.positions])

    def on_context(values: Tensor) -> Tensor:
        """[n, rows, positions] -> [n, answer tokens, context tokens]"""
        return values.cpu()[:, steps][..., positions]

    def contrast(phi: Tensor) -> Tensor:
        """LOCOS's contrast with each sentence as the needle: [..., tokens] -> [..., sentences]."""
        phi = phi * (positions > 0)  # Position 0 is an attention sink.
        sizes = sentence_of.bincount(minlength=len(text.sentences))
        inside = phi.new_zeros(*phi.shape[:-1], len(sizes)).index_add(-1, sentence_of, phi)
        outside = phi.sum(-1, keepdim=True) - inside
        return inside - sizes / (len(positions) - sizes).clamp(min=1) * outside

    def source(values: Tensor) -> Span:
        return text.sentences[int(contrast(values.sum((0, 1))).argmax())].span

    # The heads are chosen in a pass of their own, since all heads' values may not fit in memory.
    if not heads:
        peaks: list[Tensor] = []

        def score_heads(rows: Rows) -> None:
            peaks.append(contrast(on_context(rows.phi()).sum(1)).amax(-1))

        engine.observe(cache, [Capture(prefix, fed, reply.tokens, score_heads)])
        order = torch.cat(peaks).argsort(descending=True, stable=True)
        heads = [shape.heads[index] for index in order[: settings.k].tolist()]
    chosen = list(dict.fromkeys(heads))
    kept: dict[Head, Tensor] = {}

    def keep_chosen(rows: Rows) -> None:
        for head in chosen:
            if head.layer == rows.layer.index:
                kept[head] = on_context(torch.stack([rows.phi()[head.head], rows.alpha[head.head]]))

    engine.observe(cache, [Capture(prefix, fed, reply.tokens, keep_chosen)])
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
        source=source(phi),
        source_by_attention=source(alpha),
    )


def _read_or_write_answer(
    engine: Engine, cache: PrefixCache, text: Tokenised, rules: ReplyRules
) -> tuple[Prefix, Sequence[int], Reply]:
    """A cached prefix, the tokens after it whose outputs predict the answer, and the answer.

    If the model writes the answer, the prefix includes its thinking.
    """
    if text.query.answer:
        tokens, start = text.trial.tokens, text.answer_start
        reply = Reply(text.query.answer, 0, list(tokens[start:]), text.answer_spans)
        return cache.prefill([tokens[: start - 1]])[0], tokens[start - 1 : -1], reply
    batch = next(engine.read([request_for(text.trial, rules)], cache))
    (answer,) = batch.answer()
    if is_cut(answer.ending):
        warn("The answer was cut at the token limit. Raise --max-new-tokens.")
    reply, fed = rules.parse(text.trial, answer.tokens), [text.trial.tokens[-1], *answer.tokens]
    branch = cache.advance(batch.prefixes[0], fed[: reply.thought])
    return branch, fed[reply.thought :][: len(reply.tokens)], reply


# --- The page ---

# Bounds its size. This many values are kept for the sum of the heads, and as many for single heads.
_MAX_VALUES = 40_000
_ENTRY = np.dtype([("piece", "<u4"), ("value", "<f4")])


def explanation_html(explanation: Explanation) -> str:
    context, spans, tokens = explanation.context, explanation.spans, explanation.answer_tokens
    # The page shades *pieces*: a token, or several that share a character. A token of no width
    # joins its neighbour, or its value could not be seen.
    pieces, piece_starts = list[tuple[int, int]](), []
    for token, (start, end) in enumerate(spans):
        if pieces and (start < pieces[-1][1] or start == end or pieces[-1][0] == pieces[-1][1]):
            pieces[-1] = pieces[-1][0], max(pieces[-1][1], end)
        else:
            pieces.append((start, end))
            piece_starts.append(token)
    # Leading spaces are not shaded: where a line wraps, they would show at its end.
    pieces = [(end - (len(context[at:end].lstrip()) or end - at), end) for at, end in pieces]
    words, starts = _words(tokens)
    data = {
        side: _views(getattr(explanation, side), starts, piece_starts)
        for side in ("phi", "attention")
    }
    sizes = {"tokens": np.diff([*starts, len(tokens)]).tolist()}
    return render(
        "explanation.html",
        "locos._cite",
        explanation=explanation,
        words=words,
        pieces=pieces,
        data=data | sizes,
    )


def _words(tokens: list[str]) -> tuple[list[str], list[int]]:
    """The answer's words, by Unicode's rules, and the first token of each."""
    breaks = {found.start() for found in regex.finditer(r"(?w)\b", "".join(tokens))}
    words, starts, offset = list[str](), [], 0
    for index, token in enumerate(tokens):
        # Some tokenizers write the space before a word as a token.
        if not words or (token and offset in breaks and words[-1] != " "):
            words.append("")
            starts.append(index)
        words[-1] += token
        offset += len(token)
    return words, starts


def _views(values: np.ndarray, starts: list[int], piece_starts: list[int]) -> list[list[str]]:
    """The strongest pieces by head and by word of the answer. Index 0 of each is their sum."""
    total, views = np.zeros((len(starts), len(piece_starts))), []
    # One head at a time, since all of them together can take gigabytes.
    for head in values:
        by_word = np.add.reduceat(np.nan_to_num(head, posinf=0, neginf=0), starts, dtype=float)
        sums = np.add.reduceat(by_word, piece_starts, axis=1)
        total += sums
        views.append(_by_word(sums, _MAX_VALUES // len(values)))
    return [_by_word(total, _MAX_VALUES), *views]


def _by_word(sums: np.ndarray, limit: int) -> list[str]:
    return [_strongest(sums.sum(0), limit), *(_strongest(row, limit // len(sums)) for row in sums)]


def _strongest(row: np.ndarray, limit: int) -> str:
    """The largest values of either sign, in base64."""
    limit = min(max(limit, 8), len(row))
    kept = np.argpartition(-np.abs(row), limit - 1)[:limit]
    return base64.b64encode(np.rec.fromarrays([kept, row[kept]], _ENTRY).tobytes()).decode()
