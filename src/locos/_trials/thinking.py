"""The marks with which reasoning models set their thinking off from their answer."""

from typing import NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str


KNOWN = (
    Marks("<think>", "</think>"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>", "<channel|>"),
    Marks("<|channel|>analysis", "<|channel|>final<|message|>"),
)
_LONGEST_MARK = max(len(mark) for marks in KNOWN for mark in marks)
# In the harmony format a reply has to name its channel before it can say anything.
_HARMONY_TURN = "<|start|>assistant"


def skip(prompt: str) -> str:
    """Close the thinking that some templates open whether or not it is asked for."""
    if prompt.endswith(_HARMONY_TURN):
        return prompt + KNOWN[-1].closing
    marks = left_open(prompt)
    return f"{prompt}{marks.closing}\n\n" if marks else prompt


def left_open(prompt: str) -> Marks | None:
    return next((marks for marks in KNOWN if prompt.rstrip().endswith(marks.opening)), None)


class Tracker:
    """Follows a reply, token by token, to where its thinking ends."""

    def __init__(self, prompt: str) -> None:
        self._is_open = left_open(prompt) is not None
        self._start = self._end = ""
        self._count = self._thought = 0

    def follow(self, piece: str) -> int | None:
        """How many of the tokens so far are thinking; None while it is still going on."""
        if self._thought:
            return self._thought
        self._count += 1
        self._start = (self._start + piece).lstrip()[:_LONGEST_MARK]
        self._end = self._end[-_LONGEST_MARK:] + piece
        if any(marks.closing in self._end for marks in KNOWN):
            self._thought = self._count
            return self._thought
        # An opening mark may take several tokens to spell.
        opens = any(opening.startswith(self._start[: len(opening)]) for opening, _ in KNOWN)
        return None if self._is_open or (self._start and opens) else 0
