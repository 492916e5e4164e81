"""Needle-in-a-haystack probes: the filler prose, and the probe sets ``niah`` and ``nolima``.

Each of their probes hides one needle, at one point of a grid of needles, lengths, depths and names.
"""

import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import as_file, files
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Self

import regex
from pydantic import Field, model_validator

from locos._data.formats import NotTextError, read_text
from locos._data.published import HubDataset, PublishedRow, Spec, Text, read_records
from locos._errors import InputError, warn
from locos._text.batching import common_prefix
from locos._text.probe import Framing, Probe, Side, Span, scrambled, split
from locos._text.words import BLANK_LINE, find, fold, mentions, sentence_spans

# --- The filler: the prose that needles are hidden in ---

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

# Counts the tokens in a text.
Measure = Callable[[str], int]

# A context counts as full once this many consecutive sentences have not fitted.
_MAX_SKIPPED = 40
# In sentences.
_LONGEST_PARAGRAPH = 12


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
    # True for a book, which is read in order from a random paragraph. False shuffles them.
    continuous: bool

    @classmethod
    def of(cls, paragraphs: list[list[str]], *, continuous: bool) -> "Filler":
        """Divides long paragraphs, so that even a single one can be split among the sides."""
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
            sized = ((s, measure(f" {s}")) for s in islice(stream, _MAX_SKIPPED))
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


# --- The grid of needles, lengths, depths and names ---

# The placeholder for a person's name in a needle, its question and its answer.
NAME = "{CHAR}"

# In tokens. Longer sentences are skipped, so a haystack is less than this short of its length.
LONGEST_SENTENCE = 80
# Spare tokens: texts can take more joined than apart, and a system turn adds control tokens.
_JOIN_TOKENS = 4
_SYSTEM_TURN_TOKENS = 12


@dataclass(frozen=True)
class Needle:
    id: str
    # Needles that state the same thing share this.
    fact: str
    kind: str
    text: str
    question: str
    answer: str
    framing: Framing
    # Empty where the needle takes no name.
    names: tuple[str, ...] = ()

    def named(self, name: str) -> list[str]:
        """The text, the question and the answer, with the name filled in."""
        return [part.replace(NAME, name) for part in (self.text, self.question, self.answer)]

    def size(self, measure: Measure) -> int:
        """The most tokens that it takes with its question and framing."""
        framing = self.framing
        system = measure(framing.system) + _SYSTEM_TURN_TOKENS if framing.system else 0
        own = (
            _most_tokens(text, measure) + measure(framing.after.replace("{question}", question, 1))
            for text, question, _ in map(self.named, self.names or [""])
        )
        return system + measure(framing.before) + max(own) + _JOIN_TOKENS


@dataclass(frozen=True)
class Haystack:
    """The filler of a grid. Every context starts with its first sentence, to share a prefix."""

    sentences: list[str]
    # Tokens before each sentence, and after the last.
    bounds: list[int]

    @classmethod
    def of(
        cls, sentences: Sequence[str], tokens: int, measure: Measure, avoid: Sequence[str]
    ) -> "Haystack":
        """At least ``tokens`` long. A short filler repeats."""
        usable = (
            sentence
            for sentence in sentences
            if 0 < measure(f" {sentence}") <= LONGEST_SENTENCE and not mentions(sentence, avoid)
        )
        chosen: list[str] = []
        bounds = [0]
        for sentence in cycle(usable):
            size = measure(f" {sentence}") if chosen else _most_tokens(sentence, measure)
            chosen.append(sentence)
            bounds.append(bounds[-1] + size)
            if bounds[-1] >= tokens:
                return cls(chosen, bounds)
        raise InputError(
            f"Each sentence of the filler is over {LONGEST_SENTENCE} tokens or mentions an answer. "
            "Give --filler ordinary prose."
        )

    def around(self, tokens: int, depth: float) -> tuple[str, str]:
        """The text before and after a needle at ``depth``: whole sentences, ``tokens`` at most."""
        count = bisect_right(self.bounds, tokens) - 1
        slot = bisect_right(self.bounds, depth * self.bounds[count]) - 1
        before, after = self.sentences[:slot], self.sentences[slot:count]
        return " ".join([*before, ""]), " ".join(["", *after])


def is_needle_set(spec: str) -> bool:
    return Spec.family_of(spec) in ("nolima", "niah")


def read_needle_set(
    spec: str, filler: Path | None, encoding: str | None
) -> tuple[list[Needle], Filler]:
    """The needles and the filler: the user's, else NoLiMa's own books, else the built-in text."""
    parsed = Spec.parse(spec)
    parsed.require_one_of("nolima", "nolima:twohop", "nolima:hard", "niah")
    is_nolima = parsed.family == "nolima"
    needles = _nolima_needles(parsed) if is_nolima else _niah_needles(parsed)
    if is_nolima and parsed.path is None and filler is None:
        paragraphs = [p for book in _BOOKS for p in read_filler(_NOLIMA.file(book, parsed))]
    else:
        paragraphs = read_filler(filler, encoding)
    if is_nolima:
        warn(_NOLIMA_NOTICE)
    return needles, Filler.of(paragraphs, continuous=True)


def grid_probes(
    name: str,
    needles: Sequence[Needle],
    filler: Filler,
    side: Side,
    trials: int,
    *,
    lengths: Sequence[int],
    depths: int,
    names: int,
    holdout: float,
    seed: int,
    measure: Measure,
    overhead: int,
) -> list[Probe]:
    """Asking for more trials keeps the earlier ones, up to the side's whole grid."""
    lengths = sorted(set(lengths))
    levels = [step / (depths - 1) for step in range(depths)] if depths > 1 else [0.5]
    # The same for all needles and sides, so that contexts of one length have one haystack.
    fixed = overhead + max(needle.size(measure) for needle in needles)
    if lengths[0] < fixed:
        raise InputError(
            f"A length of {lengths[0]} tokens is too short: the template, a needle of "
            f"{name} and its question can take {fixed}. Use --lengths {fixed} or more."
        )
    # With nothing held out, each side has all the needles and all the filler.
    part = side if holdout else "detection"
    if not (own := _needles_of(part, needles, holdout)):
        raise InputError(
            f"{name} has too few facts or names to leave any for {side}. "
            "Add needles, or use --holdout 0."
        )
    paragraphs = filler.part(part, holdout).paragraphs
    start = random.Random(seed).randrange(len(paragraphs))
    sentences = list(chain.from_iterable(paragraphs[start:] + paragraphs[:start]))
    answers = list({word for needle in needles for word in needle.names or [needle.answer]})
    around = cache(Haystack.of(sentences, lengths[-1] - fixed, measure, answers).around)

    names = min(names, *(len(needle.names) or 1 for needle in own))
    sizes = len(own), len(lengths), depths, names
    order, probes = balanced_order(sizes, random.Random(f"{seed}-{side}")), []
    for which, length, depth, turn in order[:trials]:
        needle = own[which]
        # Vary the name along the other axes too, so that a small grid still uses many names.
        if holdout:
            turn += which + length + depth
        person = needle.names[turn % len(needle.names)] if needle.names else ""
        label = side, needle.id, person, str(lengths[length]), f"{100 * levels[depth]:.4g}%"
        context = around(lengths[length] - fixed, levels[depth])
        probes.append(_needle_probe(needle, person, context, "-".join(filter(None, label))))
    return probes


def _needles_of(side: Side, needles: Sequence[Needle], holdout: float) -> list[Needle]:
    """The side's needles, with the side's names. The split does not depend on the seed."""
    facts = split(scrambled(list({needle.fact for needle in needles})), holdout)[side]
    people = split(scrambled(list({n for needle in needles for n in needle.names})), holdout)[side]
    found = []
    for needle in needles:
        names = tuple(name for name in needle.names if name in people)
        if needle.fact in facts and (names or not needle.names):
            found.append(replace(needle, names=names))
    return found


def balanced_order(sizes: Sequence[int], rng: random.Random) -> list[tuple[int, ...]]:
    """Each point of a grid once. In any prefix, the counts along an axis differ by 2 at most."""
    order: list[tuple[int, ...]] = [()]
    for size in sizes:
        count = len(order)
        # Walk the diagonal of (points so far) x (new axis), shifting by one when it would repeat.
        period = math.lcm(count, size)
        # Shuffling each full pass over the axis keeps the balance, and decorrelates the axes.
        turns = [rng.sample(range(size), size) for _ in range(count // size)] + [[*range(size)]]
        order = [
            (*order[at % count], turns[at % count // size][(at + at // period) % size])
            for at in range(count * size)
        ]
    labels = [rng.sample(range(size), size) for size in sizes]
    return [tuple(axis[at] for axis, at in zip(labels, point, strict=True)) for point in order]


def _needle_probe(needle: Needle, name: str, around: tuple[str, str], label: str) -> Probe:
    text, question, answer = needle.named(name)
    before, after = around
    start = len(before)
    phrase: tuple[Span, ...] = ()
    if not needle.names:
        first, last = next(find(text, answer))
        phrase = ((start + first, start + last),)
    return Probe(
        id=label,
        text=before + text + after,
        question=question,
        answers=(answer,),
        evidence=((start, start + len(text)),),
        group=needle.fact,
        kind=needle.kind,
        framing=needle.framing,
        phrase=phrase,
    )


def _most_tokens(text: str, measure: Measure) -> int:
    """The tokens with or without a leading space, which a context's first sentence lacks."""
    return max(measure(text), measure(f" {text}"))


# --- niah: the answer is a phrase to be copied. The format is that of Wu et al. 2024 ---

_NIAH_FRAMING = Framing(
    before="Read this text. A question about it follows.\n\n",
    after="\n\nQuestion: {question}\nAnswer in one line, in the text's own words.",
)


class _NiahRow(PublishedRow):
    needle: Text
    question: Text
    real_needle: Text

    @model_validator(mode="after")
    def _holds_its_answer(self) -> Self:
        if not self.phrase:
            raise ValueError("real_needle is not a part of the needle")
        return self

    @property
    def phrase(self) -> str:
        """As the needle spells it, without the full stop that a right answer may lack."""
        start, end = next(find(self.needle, self.real_needle.removesuffix(".")), (0, 0))
        return self.needle[start:end]


def _niah_needles(spec: Spec) -> list[Needle]:
    with as_file(files("locos._data") / "built_in" / "needles.jsonl") as own:
        path = spec.path or own
        rows = read_records(path / own.name if path.is_dir() else path, _NiahRow, "Wu et al.")
    facts: dict[str, str] = {}
    return [
        Needle(
            id=f"needle{number}",
            fact=facts.setdefault(fold(row.needle), f"needle{number}"),
            kind="literal",
            text=row.needle,
            question=row.question,
            answer=row.phrase,
            framing=_NIAH_FRAMING,
        )
        for number, row in enumerate(rows, 1)
    ]


# --- NoLiMa (Modarressi et al. 2025): needles that share no words with their questions ---

_NOLIMA = HubDataset("amodaresi/NoLiMa", "378115b1f136b6ba78f90f78682bc55f70ec3ddd")
_NOLIMA_NOTICE = (
    "NoLiMa (Modarressi et al. 2025) is under the Adobe Research License: "
    "non-commercial research use only."
)

_BOOKS_FOLDER = "haystack/rand_shuffle"
_BOOKS = [f"{_BOOKS_FOLDER}/rand_book_{number}.txt" for number in range(1, 6)]
# One for each form that NoLiMa's questions take. None of its needles answers any of them.
_UNANSWERABLE = [f"Which character {end}?" for end in ("has been to Paraguay", "cannot swim")]
_ARGUMENT = regex.compile(r"\{(\d{1,4})\}")


class _NolimaTest(PublishedRow):
    input_args: list[str]

    def fill(self, template: str) -> str:
        return _ARGUMENT.sub(lambda mark: self.input_args[int(mark[1]) - 1], template)


class _NolimaEntry(PublishedRow):
    id: Text
    needle: Text
    questions: dict[str, Text]
    character_set: list[Text] = Field(min_length=1)
    tests: dict[str, _NolimaTest]
    task_template: str
    system_prompt: str = ""

    @model_validator(mode="after")
    def _can_be_filled(self) -> Self:
        if NAME not in self.needle:
            raise ValueError(f"the needle lacks {NAME}")
        if "{question}" not in self.task_template.partition("{haystack}")[2]:
            raise ValueError("task_template lacks {haystack}, or {question} after it")
        marks = _ARGUMENT.findall(" ".join([self.needle, *self.questions.values()]))
        for label, test in self.tests.items():
            for mark in marks:
                if not 1 <= int(mark) <= len(test.input_args):
                    raise ValueError(f"test {label} has no input_args for {{{mark}}}")
        return self

    def needles(self) -> Iterator[Needle]:
        before, _, after = self.task_template.partition("{haystack}")
        texts = {label: test.fill(self.needle) for label, test in self.tests.items()}
        for label, test in self.tests.items():
            # Tests with the same needle are one fact, and so is an entry and its "Inv" rewording.
            first = min(other for other, text in texts.items() if text == texts[label])
            for key, question in self.questions.items():
                yield Needle(
                    id=f"{self.id}-{label}-{key}",
                    fact=f"{self.id.removesuffix('Inv')}-{first}",
                    kind=key.rstrip("0123456789") or "custom",
                    text=texts[label],
                    question=test.fill(question),
                    answer=NAME,
                    framing=Framing(before, after, self.system_prompt),
                    names=tuple(dict.fromkeys(self.character_set)),
                )


def local_books(spec: str, folder: Path) -> Path | None:
    """NoLiMa's own filler, if the spec is of NoLiMa and the folder of local copies has it."""
    books = folder / "nolima" / _BOOKS_FOLDER
    return books if Spec.family_of(spec) == "nolima" and books.exists() else None


def nolima_unanswerable(probe: Probe) -> Probe:
    """Ask the unanswerable question that begins most like the probe's own."""
    question = max(_UNANSWERABLE, key=lambda each: common_prefix(each, probe.question or ""))
    return replace(probe, question=question)


def _nolima_needles(spec: Spec) -> list[Needle]:
    variant = spec.options[0] if spec.options else "onehop"
    filename = "needle_set_hard.json" if variant == "hard" else "needle_set.json"
    path = _NOLIMA.file(f"needlesets/{filename}", spec)
    entries = read_records(path, _NolimaEntry, "NoLiMa")
    [(commonest, count)] = Counter(entry.id for entry in entries).most_common(1)
    if count > 1:
        raise InputError(f"{path} has {count} entries with the id {commonest}. Give each its own.")
    found = [n for entry in entries for n in entry.needles() if variant in ("hard", n.kind)]
    if not found:
        raise InputError(
            f"{path} has no {variant} questions. Use nolima:hard=PATH to take all that a file has."
        )
    return found
