"""One answer's explanation as an HTML page that needs no network."""

import base64
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from locos._report.templates import render

if TYPE_CHECKING:
    from locos._explanation import Explanation

_LEVELS = np.iinfo(np.int16).max


class _Piece(NamedTuple):
    """Text that is shaded as one: a token, or tokens that share characters."""

    start: int
    end: int
    tokens: list[int]


def explanation_html(explanation: "Explanation") -> str:
    context, pieces = explanation.context, _pieces(explanation.spans)
    parts, done = [], 0
    for start, end, _ in pieces:
        # A shaded leading space would be left behind at the end of a line.
        if word := context[start:end].lstrip():
            start = end - len(word)
        parts.append(
            {"before": context[done:start], "text": context[start:end], "span": (start, end)}
        )
        done = end
    return render(
        "explanation.html",
        explanation=explanation,
        parts=parts,
        rest=context[done:],
        data={
            "phi": _packed(explanation.phi, pieces),
            "attention": _packed(explanation.attention, pieces),
        },
    )


def _pieces(spans: list[tuple[int, int]]) -> list[_Piece]:
    pieces: list[_Piece] = []
    for token, (start, end) in sorted(enumerate(spans), key=lambda item: item[1]):
        last = pieces[-1] if pieces else None
        # A token of no width joins a neighbour, or its share could not be seen.
        if last and (start < last.end or start == end or last.start == last.end):
            pieces[-1] = _Piece(last.start, max(last.end, end), [*last.tokens, token])
        else:
            pieces.append(_Piece(start, end, [token]))
    return pieces


def _packed(values: np.ndarray, pieces: list[_Piece]) -> dict[str, Any]:
    """[heads, answer tokens, pieces] as 16-bit integers, with a scale for each row."""
    finite = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    sums = np.zeros((*values.shape[:2], len(pieces)), dtype=np.float32)
    for index, piece in enumerate(pieces):
        sums[..., index] = finite[..., piece.tokens].sum(axis=-1)
    scales = np.abs(sums).max(axis=-1, initial=0).astype(float) / _LEVELS
    levels = np.rint(sums / np.where(scales > 0, scales, 1)[..., None]).astype("<i2")
    return {"scales": scales.tolist(), "levels": base64.b64encode(levels.tobytes()).decode()}
