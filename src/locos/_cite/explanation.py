"""Where in its context one answer came from."""

import base64
from dataclasses import dataclass

import numpy as np
import regex

from locos._heads import Head
from locos._report.formatting import framed, render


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


# Bounds the page's size: the values kept for all heads together, and again for the single heads.
_VALUES = 40_000
_ENTRY = np.dtype([("piece", "<u4"), ("value", "<f4")])


def explanation_html(explanation: "Explanation") -> str:
    context, spans, tokens = explanation.context, explanation.spans, explanation.answer_tokens
    # A piece is shaded as one: a token, or tokens that share characters. One of no width joins
    # a neighbour, or its share could not be seen.
    pieces, firsts = list[tuple[int, int]](), []
    for token, (start, end) in enumerate(spans):
        if pieces and (start < pieces[-1][1] or start == end or pieces[-1][0] == pieces[-1][1]):
            pieces[-1] = pieces[-1][0], max(pieces[-1][1], end)
        else:
            pieces.append((start, end))
            firsts.append(token)
    # A shaded leading space would be left behind at the end of a line.
    pieces = [(end - (len(context[at:end].lstrip()) or end - at), end) for at, end in pieces]
    words, starts = _words(tokens)
    data = {
        side: _views(getattr(explanation, side), starts, firsts) for side in ("phi", "attention")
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


def _views(values: np.ndarray, starts: list[int], firsts: list[int]) -> list[list[str]]:
    """[1 + heads, 1 + words]: the strongest pieces of each choice, where 0 is all together."""
    total, views = np.zeros((len(starts), len(firsts))), []
    # A head at a time, since all of them together can take gigabytes.
    for head in values:
        by_word = np.add.reduceat(np.nan_to_num(head, posinf=0, neginf=0), starts, dtype=float)
        sums = np.add.reduceat(by_word, firsts, axis=1)
        total += sums
        views.append(_by_word(sums, _VALUES // len(values)))
    return [_by_word(total, _VALUES), *views]


def _by_word(sums: np.ndarray, limit: int) -> list[str]:
    return [_strongest(sums.sum(0), limit), *(_strongest(row, limit // len(sums)) for row in sums)]


def _strongest(row: np.ndarray, limit: int) -> str:
    """The largest values of either sign, in base64."""
    limit = min(max(limit, 8), len(row))
    kept = np.argpartition(-np.abs(row), limit - 1)[:limit]
    return base64.b64encode(np.rec.fromarrays([kept, row[kept]], _ENTRY).tobytes()).decode()
