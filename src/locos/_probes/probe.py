"""One question about a text, with the place where the text answers it."""

from dataclasses import dataclass

Span = tuple[int, int]


@dataclass(frozen=True)
class Framing:
    """What stands around a context in the chat."""

    before: str = ""
    # The question takes the place of the first "{question}".
    after: str = "\n\nQuestion: {question}"
    system: str = ""
    # Earlier turns: a question and its answer.
    examples: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Probe:
    id: str
    # With a question this is a context, for the chat template; without, a verbatim prompt.
    text: str
    question: str | None
    # The gold first, then its aliases.
    answers: tuple[str, ...]
    # Character offsets into text. Empty in the no-needle control, and in tasks that mark none.
    evidence: tuple[Span, ...]
    # Probes of one group stay on one side of a split and are resampled together.
    group: str
    kind: str = "custom"
    # The first words of the reply, supplied to the model.
    reply: str = ""
    # The other needles' answers. An output that also names one of them is wrong.
    rivals: tuple[str, ...] = ()
    # The accuracy of an informed guess, where that is known.
    chance: float | None = None
    framing: Framing = Framing()
    # The part of the evidence that Wu's detector watches, where that is not all of it.
    phrase: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Splits:
    detection: list[Probe]
    calibration: list[Probe]
    evaluation: list[Probe]
