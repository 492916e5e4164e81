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
