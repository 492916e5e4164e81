"""What some heads did on one trial, step by step."""

from dataclasses import dataclass

import numpy as np

from locos._heads import Head


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A step is the attention row that predicts one token of the reply."""

    reply: str
    tokens: list[str]
    # [steps], bool: the token is part of the answer.
    answer: np.ndarray
    heads: list[Head]
    # [steps, heads]: the LOCOS score. Its mean over the answer's steps is the trial's score.
    by_step: np.ndarray
    # The tokens whose logits a head's output raises most, and by how much: the mean over the
    # answer's steps, or over all if the reply lacks the answer.
    promoted: dict[Head, list[tuple[str, float]]]

    def to_table(self) -> list[dict[str, object]]:
        """A row for each step and head; ``pandas.DataFrame`` takes it as it is."""
        return [
            {"step": step, "token": token, "answer": bool(self.answer[step])}
            | {**head._asdict(), "score": float(score)}
            for step, token in enumerate(self.tokens)
            for head, score in zip(self.heads, self.by_step[step], strict=True)
        ]

    def __repr__(self) -> str:
        return f"<Trace of {len(self.heads)} heads over {len(self.tokens)} steps: {self.reply!r}>"
