"""A model's reply: where it ends, what its text is, and whether it gives the right answer."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

import regex

from locos._text.batching import common_prefix
from locos._text.encoding import THINKING_MARKS, Encoder, Trial, pending_closing_mark
from locos._text.probe import Probe, Span
from locos._text.words import find, fold, mentioned, mentions, ungrouped, words

# --- Where a reply ends ---

MAX_NEW_TOKENS = 50
THINKING_TOKENS = 4096

# Which line break ends a reply: the first, as in the paper; the first after the reply has
# committed to an answer; or none.
Stop = Literal["line", "answer", "never"]
# Why a reply ended: EOS, a line break, max_new_tokens, the cap on thinking, or a full context.
Ending = Literal["end", "line", "limit", "thinking-limit", "context-limit"]

# The stop test reads only this many of the last characters, so that every step costs the same.
_RECENT_CHARACTERS = 2000
_LONGEST_MARK = max(map(len, [*THINKING_MARKS, *THINKING_MARKS.values()]))
# A line that announces the answer: it ends in a colon, or opens a code block.
_LEAD_IN = regex.compile(r"[:：]\**\s*$|^\s*```\w*\s*$")
_LIST_ITEM = regex.compile(r"\s*(?:[-*•]|\d+[.)])\s")


@dataclass(frozen=True)
class Reply:
    # What follows any thinking, up to the line break that ends it.
    text: str
    # How many generated tokens were thinking.
    thought: int
    # The tokens after the thinking, without EOS.
    tokens: list[int]
    # Each token's character offsets into text. Tokens that split one character all cover it.
    spans: list[Span]

    def steps(self, span: Span) -> list[int]:
        """Indices of the tokens that overlap a span."""
        return [i for i, (start, end) in enumerate(self.spans) if start < span[1] and end > span[0]]


@dataclass(frozen=True)
class ReplyRules:
    """When to stop generating, and how to read the generated tokens."""

    encoder: Encoder
    eos: Collection[int]
    max_new_tokens: int = MAX_NEW_TOKENS
    stop: Stop = "line"

    @property
    def token_limit(self) -> int:
        return self.max_new_tokens + (self.thinking_limit if self.encoder.thinks else 0)

    @property
    def thinking_limit(self) -> int:
        return max(THINKING_TOKENS, self.max_new_tokens)

    def ending(self, trial: Trial, tokens: Sequence[int]) -> Ending | None:
        return next(filter(None, map(StopTest(self, trial), tokens)), None)

    def text(self, trial: Trial, tokens: Sequence[int]) -> str:
        """The reply without its thinking, and without the lines after it stops."""
        lines, kept = _Lines(self, trial.probe), []
        for line in self.encoder.decode(self._split_thinking(trial, tokens)[0]).split("\n"):
            if lines.excludes(line):
                break
            kept.append(line)
            if lines.ends_with(line):
                break
        return "\n".join(kept).strip()

    def parse(self, trial: Trial, tokens: Sequence[int]) -> Reply:
        answer, thought = self._split_thinking(trial, tokens)
        return Reply(self.text(trial, tokens), thought, answer, self._spans(answer))

    def supplied(self, tokens: Sequence[int]) -> Reply:
        """A teacher-forced reply, to which no stop rule applies."""
        return Reply(self.encoder.decode(tokens).strip(), 0, list(tokens), self._spans(tokens))

    def _spans(self, tokens: Sequence[int]) -> list[Span]:
        whole = self.encoder.decode(tokens)
        lead = len(whole) - len(whole.lstrip())
        spans, start = [], 0
        for count in range(1, len(tokens) + 1):
            part = self.encoder.decode(tokens[:count])
            complete = max(common_prefix(part, whole), start)
            spans.append((start - lead, complete + (len(part) > complete) - lead))
            start = complete
        return spans

    def _split_thinking(self, trial: Trial, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The tokens after the thinking, and the number of thinking tokens."""
        thought: int | None = 0
        if self.encoder.thinks:
            tracker = _ThinkingTracker(trial.prompt)
            for token in tokens:
                thought = tracker.follow(self.encoder.piece(token))
        thought = len(tokens) if thought is None else thought
        return [token for token in tokens[thought:] if token not in self.eos], thought


class StopTest:
    """Call it with each token of one reply. It returns the ending once the reply is over."""

    def __init__(self, rules: ReplyRules, trial: Trial) -> None:
        self._rules, self._prompt_length = rules, len(trial.tokens)
        self._tracker = _ThinkingTracker(trial.prompt) if rules.encoder.thinks else None
        self._lines = _Lines(rules, trial.probe)
        self._count = 0
        # The current line: its decoded text, and the tokens that are not yet decoded.
        self._begun, self._unread = "", list[int]()

    def __call__(self, token: int) -> Ending | None:
        rules, encoder = self._rules, self._rules.encoder
        if token in rules.eos:
            return "end"
        self._count += 1
        thought = self._tracker.follow(encoder.piece(token)) if self._tracker else 0
        if thought is None or thought == self._count:
            self._lines.restart()
            self._begun, self._unread = "", []
        elif rules.stop != "never" and self._completes_last_line(token):
            return "line"
        if encoder.limit and self._prompt_length + self._count >= encoder.limit:
            return "context-limit"
        if thought is None:
            return "thinking-limit" if self._count >= rules.thinking_limit else None
        return "limit" if self._count - thought >= rules.max_new_tokens else None

    def _completes_last_line(self, token: int) -> bool:
        encoder, lines = self._rules.encoder, self._lines
        self._unread.append(token)
        if "\n" not in encoder.piece(token):
            return False
        *whole, self._begun = (self._begun + encoder.decode(self._unread)).split("\n")
        self._unread = []
        return any(lines.excludes(line) or lines.ends_with(line) for line in whole)


class _ThinkingTracker:
    """Follows a reply token by token, to find where its thinking ends."""

    def __init__(self, prompt: str) -> None:
        self._opened_by_prompt = pending_closing_mark(prompt) is not None
        # The reply's first and last characters.
        self._start = self._end = ""
        self._count = self._thought = 0

    def follow(self, piece: str) -> int | None:
        """How many of the tokens so far are thinking; None while it is still going on."""
        if self._thought:
            return self._thought
        self._count += 1
        self._start = (self._start + piece).lstrip()[:_LONGEST_MARK]
        self._end = self._end[-_LONGEST_MARK:] + piece
        if any(closing in self._end for closing in THINKING_MARKS.values()):
            self._thought = self._count
            return self._thought
        # An opening mark may take several tokens to spell.
        opens = any(opening.startswith(self._start[: len(opening)]) for opening in THINKING_MARKS)
        return None if self._opened_by_prompt or (self._start and opens) else 0


class _Lines:
    """Applies the ``Stop`` rule to a reply's lines, one at a time."""

    def __init__(self, rules: ReplyRules, probe: Probe) -> None:
        self._stop, self._names = rules.stop, (*probe.answers, *probe.rivals)
        # Outside a chat a model emits no EOS, and may go on to copy the context with its answer.
        self._in_chat = probe.question is not None and bool(rules.encoder.tokenizer.chat_template)
        # The first lines of multi-line answers: a reply that ends in one of these goes on.
        golds = [answer.split("\n") for answer in probe.answers]
        starts = (fold(" ".join(gold[:n])) for gold in golds for n in range(1, len(gold)))
        self._unfinished_golds = tuple(filter(None, starts))
        self.restart()

    def restart(self) -> None:
        self._recent, self._has_answered, self._in_list = "", False, False

    def excludes(self, line: str) -> bool:
        """Whether the reply was over before this line."""
        if self._stop != "answer" or not self._recent:
            return False
        return line.startswith("Question:") or (self._in_list and not _LIST_ITEM.match(line))

    def ends_with(self, line: str) -> bool:
        """Record this line, and return whether it is the reply's last."""
        if self._stop == "never" or not (self._recent or line.strip()):
            return False
        is_first = not self._recent
        self._recent = f"{self._recent}{line}\n"[-_RECENT_CHARACTERS:]
        self._has_answered = self._has_answered or mentions(self._recent, self._names)
        if self._stop == "line" or (is_first and self._has_answered):
            return True
        if self._in_chat:
            # An answer further down may be one item of a list, so its paragraph is read whole.
            return self._has_answered and not line.strip()
        self._in_list = not is_first and bool(_LIST_ITEM.match(line))
        goes_on = self._in_list or not line.strip() or _LEAD_IN.search(line)
        return not (goes_on or fold(self._recent).endswith(self._unfinished_golds))


# --- Whether a reply gives the answer ---

MIN_RECALL = 0.5

# These match where a span starts or ends inside a number: "-5", ".5", "1/5", "5:30", or "3-5".
_JOINS = r"[\p{Latin}\p{Cyrillic}\d)%.-]"
_STARTS_INSIDE = regex.compile(
    rf"(?<=(?<!{_JOINS})[-−–.][*\p{{Sc}}]*|\b(?i:minus|negative) |(?<![\d/])\d\d?/)\p{{Sc}}?\d"
    rf"|(?<={_JOINS})[-−–.]\d|(?<=\d:)\d\d\b|(?<=\b\d{{1,3}}\p{{Zs}})\d{{3}}\b"
)
_ENDS_INSIDE = regex.compile(
    r"(?<=\b\d\d?)(?:/\d|:(?!00)\d\d)|(?<=\d) (?:hundred|thousand|[mb]illion)\b"
    r"|(?<=\b\d{1,3})\p{Zs}\d{3}\b"
)

_NOT = regex.compile(r"(?i:\b(?:not|cannot|never|neither|nor|rather than|instead of)|n['’]t)\b")
_IN_CLAUSE = r"""[\w *`'"“”‘’]"""
_NOT_BEFORE = regex.compile(
    rf"(?<={_NOT.pattern}(?P<clause>{_IN_CLAUSE}{{0,80}}?)(?:\w+ or )?(?:(?:Mrs?|Ms|Dr)\. )?)"
)
# A negation in what a verbatim prompt asks: in a question, or in its unfinished last sentence.
_NOT_ASKED = regex.compile(rf"{_NOT.pattern}[^.!]*(?:\?|$)")
_NOT_AFTER = regex.compile(
    rf"[*_`]* (?:is|are|was|were|does|did|has) ?{_NOT.pattern}(?P<clause>{_IN_CLAUSE}*)"
)
# Words that add nothing to a name, as in "it is not the one".
_EMPTY_WORDS = (
    "a an the in at to from by with it is was has have be been one answer right correct think"
)

# Up to the first full stop that neither ends an abbreviation nor comes before a correction.
_FIRST_SENTENCE = regex.compile(
    r"""(.+?)[*_`'"”’)]*(?:(?<!\b\p{Lu}\p{Ll}{0,3}|\.\p{L})[.!][*_'"”’]*(?:\s++|$)|。)"""
    r"(?!(?i:or|no|wait|actually|sorry|maybe)\b)"
)
# Masks each character of an answer, so that its own full stops end no sentence.
_MASK = "\0"
# How many of a verbatim prompt's last characters count as its question.
_QUESTION_CHARACTERS = 100


def locate(output: str, answers: Sequence[str]) -> Span | None:
    """The first match of any alias, the longest if several tie. Whole words beat substrings."""
    spans = _spans(output, answers, whole=True) or _spans(output, answers, whole=False)
    return min(spans, key=lambda span: (span[0], -span[1]), default=None)


def gate_failure(output: str, probe: Probe, *, paper: bool = False) -> str | None:
    """Why a detection trial fails the correctness gate, or None if it passes.

    The paper's gate only asks that the output has the answer's words.
    """
    if not output.strip():
        return "the output is empty"
    recalls = {answer: _rouge_1_recall(output, answer) for answer in probe.answers}
    recalled = [answer for answer, recall in recalls.items() if recall > MIN_RECALL]
    if not recalled:
        return f"ROUGE-1 recall is {max(recalls.values()):.2f}, not above {MIN_RECALL}"
    if locate(output, recalled) is None:
        return "the output has the answer's words, but not the answer as written"
    if not (paper or _stated(short_answer(output, probe) or output, probe.answers, probe)):
        return "the reply has the answer's words, but gives another answer or none"
    return None


def is_correct(output: str, probe: Probe) -> bool:
    """Whether the output states an answer, and no distractor outside that answer."""
    output = short_answer(output, probe) or output
    named = _stated(output, probe.answers, probe)
    return bool(named) and all(
        any(start <= rival_start and rival_end <= end for start, end in named)
        for rival_start, rival_end in _stated(output, probe.rivals, probe)
    )


def short_answer(output: str, probe: Probe) -> str | None:
    """The first sentence, if that is plainly the whole answer. A base model rambles on after it."""
    masked = output
    for start, end in _stated(output, (*probe.answers, *probe.rivals), probe):
        masked = masked[:start] + _MASK * (end - start) + masked[end:]
    # A full stop before a number, as in "approx. 5", may not end the sentence.
    if not (first := _FIRST_SENTENCE.match(masked)) or output[first.end() :][:1].isdigit():
        return None
    completes_prompt = probe.text[-1:].isalnum() and probe.question is None
    completes_reply = probe.reply and output[0].islower()
    is_name = first[1].endswith(_MASK) or (_MASK in first[1] and _adds_nothing(first[1], probe))
    return output[: first.end(1)] if completes_prompt or completes_reply or is_name else None


def graded_ending(ending: str | None, output: str, probe: Probe) -> str | None:
    """The ending to report. A reply graded on its first sentence lost nothing to a limit."""
    is_limit = ending in ("limit", "context-limit")
    return "sentence" if is_limit and short_answer(output, probe) else ending


def _stated(output: str, phrases: Sequence[str], probe: Probe) -> list[Span]:
    """Where the output names a phrase, other than as part of a number or in order to deny it."""
    # 3 may be written 3.0 or 3.00.
    numbers = [p if "." in p else f"{p}." for p in phrases if p[-1:].isdigit()]
    padded = [number + zeros for number in numbers for zeros in ("0", "00")]
    return [
        (start, end)
        for start, end in _spans(output, [*phrases, *padded], whole=True)
        if not (_STARTS_INSIDE.match(output, start) or _ENDS_INSIDE.match(output, end))
        if not _is_denied(_NOT_BEFORE.match(output, start), _NOT_AFTER.match(output, end), probe)
    ]


def _is_denied(before: regex.Match | None, after: regex.Match | None, probe: Probe) -> bool:
    if (_NOT if probe.question else _NOT_ASKED).search(_question(probe)):
        # "Yuki did not go" is a right reply to "Who did not go?"
        return before is not None and not words(before["clause"])
    return any(found and _adds_nothing(found["clause"], probe) for found in (before, after))


def _adds_nothing(text: str, probe: Probe) -> bool:
    """Whether the text has only empty words and words of the question."""
    return {*_rouge_tokens(text)} <= {*_rouge_tokens(f"{_EMPTY_WORDS} {_question(probe)}")}


def _question(probe: Probe) -> str:
    return probe.question or probe.text[-_QUESTION_CHARACTERS:]


def _spans(output: str, phrases: Sequence[str], *, whole: bool) -> list[Span]:
    if whole:
        phrases = list(mentioned(output, phrases))
    return [span for phrase in phrases for span in find(output, phrase, whole=whole)]


# --- ROUGE ---


def rouge_l(output: str, answers: Sequence[str]) -> float:
    """Stemmed ROUGE-L F1 against the alias that scores best."""
    predicted = _rouge_tokens(output)
    return max(_subsequence_f1(predicted, _rouge_tokens(answer)) for answer in answers)


def stems(text: str) -> list[str]:
    """The text's stemmed words, with 4,812 as one word."""
    return _rouge_tokens(ungrouped(text))


def _rouge_tokens(text: str) -> list[str]:
    """As rouge-score stems and splits a text, except that letters beyond a-z are kept."""
    return [_stemmer()(word) if len(word) > 3 else word for word in words(text)]


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer  # It takes over a second to load.

    return lru_cache(maxsize=2**16)(PorterStemmer().stem)


def _rouge_1_recall(output: str, answer: str) -> float:
    predicted, wanted = Counter(stems(output)), Counter(stems(answer))
    return (predicted & wanted).total() / max(wanted.total(), 1)


def _subsequence_f1(predicted: list[str], wanted: list[str]) -> float:
    """F1 of the longest common subsequence."""
    lengths = [0] * (len(wanted) + 1)
    for word in filter(set(wanted).__contains__, predicted):
        above = lengths.copy()
        for at, other in enumerate(wanted):
            lengths[at + 1] = above[at] + 1 if word == other else max(above[at + 1], lengths[at])
    if not lengths[-1]:
        return 0.0
    precision, recall = lengths[-1] / len(predicted), lengths[-1] / len(wanted)
    return 2 * precision * recall / (precision + recall)
