"""When and why a reply is over, what it says, and which of its tokens say what."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import regex

from locos._text.batching import common_prefix
from locos._text.encoding import Encoder, Tracker, Trial
from locos._text.grading import short_answer
from locos._text.probe import Probe, Span
from locos._text.words import fold, mentions

MAX_NEW_TOKENS = 50
THINKING_TOKENS = 4096

# Which line break ends a reply: the first, as in the paper; the first after the reply has
# committed to an answer; or none.
Stop = Literal["line", "answer", "never"]
# "end" is the model's own. The last three are limits: on the answer, on thinking, and the model's.
Ending = Literal["end", "line", "limit", "thinking-limit", "context-limit"]

# Characters of a reply that the stop test looks back on, so that every step costs the same.
_RECENT = 2000
_LEAD_IN = regex.compile(r"[:：]\**\s*$|^\s*```\w*\s*$")
_ITEM = regex.compile(r"\s*(?:[-*•]|\d+[.)])\s")


@dataclass(frozen=True)
class Reply:
    # What is said after any thinking, up to the line break that ends it.
    text: str
    # How many generated tokens were thinking.
    thought: int
    tokens: list[int]
    # Character offsets into text. The tokens of a split character share it.
    spans: list[Span]

    def steps(self, span: Span) -> list[int]:
        """Indices of the tokens that overlap a span."""
        return [i for i, (start, end) in enumerate(self.spans) if start < span[1] and end > span[0]]


@dataclass(frozen=True)
class ReplyRules:
    encoder: Encoder
    eos: Collection[int]
    max_new_tokens: int = MAX_NEW_TOKENS
    stop: Stop = "line"

    @property
    def token_limit(self) -> int:
        return self.max_new_tokens + self.thinking_limit * self.encoder.thinks

    @property
    def thinking_limit(self) -> int:
        return max(THINKING_TOKENS, self.max_new_tokens)

    def ending(self, trial: Trial, tokens: Sequence[int]) -> Ending | None:
        return next(filter(None, map(StopTest(self, trial), tokens)), None)

    def text(self, trial: Trial, tokens: Sequence[int]) -> str:
        return self._kept(trial.probe, self.encoder.decode(self._said(trial, tokens)[0]))

    def parse(self, trial: Trial, tokens: Sequence[int]) -> Reply:
        said, thought = self._said(trial, tokens)
        return Reply(self.text(trial, tokens), thought, said, self._spans(said))

    def supplied(self, tokens: Sequence[int]) -> Reply:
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

    def _said(self, trial: Trial, tokens: Sequence[int]) -> tuple[list[int], int]:
        thought: int | None = 0
        if self.encoder.thinks:
            tracker = Tracker(trial.prompt)
            for token in tokens:
                thought = tracker.follow(self.encoder.piece(token))
        thought = len(tokens) if thought is None else thought
        return [token for token in tokens[thought:] if token not in self.eos], thought

    def _kept(self, probe: Probe, text: str) -> str:
        lines, kept = _Lines(self, probe), []
        for line in text.split("\n"):
            if lines.excludes(line):
                break
            kept.append(line)
            if lines.ends_with(line):
                break
        return "\n".join(kept).strip()


def graded_ending(ending: str | None, output: str, probe: Probe) -> str | None:
    """The ending to report. A reply graded on its first sentence lost nothing to a limit."""
    is_limit = ending in ("limit", "context-limit")
    return "sentence" if is_limit and short_answer(output, probe) else ending


class StopTest:
    """Is given one reply's tokens in turn, and says why the reply is over once it is."""

    def __init__(self, rules: ReplyRules, trial: Trial) -> None:
        self._rules, self._prompt = rules, len(trial.tokens)
        self._tracker = Tracker(trial.prompt) if rules.encoder.thinks else None
        self._lines = _Lines(rules, trial.probe)
        self._count = 0
        # The line that is being written: its text so far, and the tokens after that.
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
        if encoder.limit and self._prompt + self._count >= encoder.limit:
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


class _Lines:
    """The rule for line breaks, applied to a reply's lines in turn."""

    def __init__(self, rules: ReplyRules, probe: Probe) -> None:
        self._stop, self._names = rules.stop, (*probe.answers, *probe.rivals)
        # Outside a chat a model never ends its turn. It goes on to copy the text, answer and all.
        self._in_chat = probe.question is not None and bool(rules.encoder.tokenizer.chat_template)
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
        return line.startswith("Question:") or (self._in_list and not _ITEM.match(line))

    def ends_with(self, line: str) -> bool:
        if self._stop == "never" or not (self._recent or line.strip()):
            return False
        is_first, self._recent = not self._recent, f"{self._recent}{line}\n"[-_RECENT:]
        self._has_answered = self._has_answered or mentions(self._recent, self._names)
        if self._stop == "line" or (is_first and self._has_answered):
            return True
        if self._in_chat:
            # An answer further down may be one item of a list, so its paragraph is read whole.
            return self._has_answered and not line.strip()
        self._in_list = not is_first and bool(_ITEM.match(line))
        goes_on = self._in_list or not line.strip() or _LEAD_IN.search(line)
        return not (goes_on or fold(self._recent).endswith(self._unfinished_golds))
