"""The prose that needles are hidden in: reading it, and filling a context with it."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from itertools import accumulate, chain, islice
from pathlib import Path

import regex

from locos._data.formats import NotTextError, read_text
from locos._errors import InputError
from locos._text.probe import Probe, Side, Span, split
from locos._text.words import BLANK_LINE, mentions, sentence_spans

_GUTENBERG_START = regex.compile(
    r"^\*{3} ?START OF (?:THE|THIS) PROJECT GUTENBERG[^*]{0,300}\*{3}"
    r"(?:\s*(?:Produced|E-?text prepared) by(?:.+\n)+)?",
    regex.IGNORECASE | regex.MULTILINE,
)
_GUTENBERG_END = regex.compile(
    r"^(?:\*{3} ?)?End of (?:the |this )?Project Gutenberg", regex.IGNORECASE | regex.MULTILINE
)
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}ー、，。]"
_WRAP_IN_CJK = regex.compile(rf"(?<={_CJK})\n(?={_CJK})")

# Tokens in a text.
Measure = Callable[[str], int]

# Sentences in a row that may be passed over before a context counts as full.
_PATIENCE = 40
_LONGEST_PARAGRAPH = 12
_GIVEN_WORDS, _SCORED_WORDS = 8, 48


def read_filler(path: Path | None, encoding: str | None = None) -> list[list[str]]:
    """Paragraphs of sentences from a text file or a folder of them; None is the built-in text."""
    paragraphs = [
        sentences
        for text in _texts(path, encoding)
        for paragraph in BLANK_LINE.split(_without_gutenberg(text))
        if (sentences := _sentences(paragraph))
    ]
    if not paragraphs:
        raise InputError(f"{path} holds no text. Give a text file, or a folder of text files.")
    return paragraphs


def _texts(path: Path | None, encoding: str | None) -> Iterator[str]:
    if path is None:
        yield (files("locos._data") / "built_in" / "filler.txt").read_text(encoding="utf-8")
    elif not path.is_dir():
        yield read_text(path, encoding)
    else:
        for parts in sorted(file.relative_to(path).parts for file in path.rglob("*")):
            file = path.joinpath(*parts)
            is_hidden = any(part.startswith(".") for part in parts)
            if file.is_file() and not is_hidden and file.suffix != ".gz":
                with suppress(NotTextError):
                    yield read_text(file, encoding)


def _without_gutenberg(text: str) -> str:
    # One file may hold several books, each between its own header and licence.
    books = _GUTENBERG_START.split(text)[1:] or [text]
    return "\n\n".join(_GUTENBERG_END.split(book, maxsplit=1)[0] for book in books)


def _sentences(paragraph: str) -> list[str]:
    paragraph = " ".join(_WRAP_IN_CJK.sub("", paragraph).split())
    return [paragraph[start:end] for start, end in sentence_spans(paragraph)]


@dataclass(frozen=True)
class Filler:
    paragraphs: list[list[str]]
    # A book reads on from a random paragraph; unrelated paragraphs are shuffled.
    continuous: bool

    @classmethod
    def of(cls, paragraphs: list[list[str]], *, continuous: bool) -> "Filler":
        """Long paragraphs are cut, so that even a text of one can be split three ways."""
        size = min(_LONGEST_PARAGRAPH, max(sum(map(len, paragraphs)) // 10, 1))
        pieces = [p[i : i + size] for p in paragraphs for i in range(0, len(p), size)]
        return cls(pieces, continuous)

    def part(self, side: Side, holdout: float) -> "Filler":
        if not (paragraphs := split(self.paragraphs, holdout)[side]):
            raise InputError("The filler is too short to split; give --filler a longer text.")
        return Filler(paragraphs, self.continuous)

    def sentences(
        self, budget: int, measure: Measure, avoid: Sequence[str], rng: random.Random
    ) -> list[str]:
        """Whole sentences of nearly ``budget`` tokens that mention nothing in ``avoid``."""
        chosen: list[str] = []
        stream = self._endless(rng)
        while budget > 0:
            sized = ((s, measure(f" {s}")) for s in islice(stream, _PATIENCE))
            fitting = ((s, n) for s, n in sized if 0 < n <= budget and not mentions(s, avoid))
            sentence, size = next(fitting, (None, 0))
            if sentence is None:
                break
            chosen.append(sentence)
            budget -= size
        if budget > 200:
            raise InputError(
                f"The filler leaves a context {budget} tokens short: its sentences are too long, "
                "or all mention an answer. Give --filler ordinary prose."
            )
        return chosen

    def _endless(self, rng: random.Random) -> Iterator[str]:
        while True:
            if self.continuous:
                start = rng.randrange(len(self.paragraphs))
                order = self.paragraphs[start:] + self.paragraphs[:start]
            else:
                order = rng.sample(self.paragraphs, len(self.paragraphs))
            yield from chain.from_iterable(order)


def place(
    sentences: Sequence[str], needles: Sequence[str], depths: Sequence[float]
) -> tuple[str, list[Span]]:
    """Put each needle at the sentence boundary nearest its depth. Depths rise from 0 to 1."""
    boundaries = [0, *accumulate(len(sentence) + 1 for sentence in sentences)]
    slots = [
        min(range(len(boundaries)), key=lambda i: abs(boundaries[i] - depth * boundaries[-1]))
        for depth in depths
    ]
    pieces = list(sentences)
    spans = []
    inserted = 0
    for earlier, (slot, needle) in enumerate(zip(slots, needles, strict=True)):
        pieces.insert(slot + earlier, needle)
        start = boundaries[slot] + inserted
        spans.append((start, start + len(needle)))
        inserted += len(needle) + 1
    return " ".join(pieces), spans


def prose_probes(count: int) -> list[Probe]:
    """Openings of the built-in filler's paragraphs, each with its next words as the answer.

    They come from the filler's end, which detection sees only if little is held out.
    """
    found = []
    for number, sentences in reversed(list(enumerate(read_filler(None)))):
        words = " ".join(sentences).split()[: _GIVEN_WORDS + _SCORED_WORDS]
        given, scored = " ".join(words[:_GIVEN_WORDS]), " ".join(words[_GIVEN_WORDS:])
        if scored:
            found.append(Probe(f"text-{number}", given, None, (scored,), (), f"text-{number}"))
    return found[:count]
