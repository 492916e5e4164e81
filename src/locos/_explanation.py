"""Where in its context one answer came from."""

from dataclasses import dataclass

import numpy as np

from locos._heads import Head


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
        from locos._report.explanation import explanation_html
        from locos._report.formatting import framed

        return framed(explanation_html(self), "Where the answer came from")
