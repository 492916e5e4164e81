"""One answer's explanation as an HTML page that needs no network."""

import base64
from typing import TYPE_CHECKING

import numpy as np
import regex

from locos._report.formatting import render

if TYPE_CHECKING:
    from locos._explanation import Explanation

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
        "explanation.html", explanation=explanation, words=words, pieces=pieces, data=data | sizes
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
