"""When a reply is over, what it says, and which of its tokens say what."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from locos._probes.probe import Span
from locos._trials import thinking
from locos._trials.encoding import Encoder, Trial
from locos._trials.packing import common_prefix

MAX_NEW_TOKENS = 50
THINKING_TOKENS = 4096


@dataclass(frozen=True)
class Reply:
    # The first line after any thinking.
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
class Reader:
    encoder: Encoder
    eos: Collection[int]
    max_new_tokens: int = MAX_NEW_TOKENS
    # A line break does not end the reply.
    multiline: bool = False

    @property
    def token_limit(self) -> int:
        return self.max_new_tokens + self._thinking_limit * self.encoder.thinks

    @property
    def _thinking_limit(self) -> int:
        return max(THINKING_TOKENS, self.max_new_tokens)

    def finished(self, trial: Trial, tokens: list[int]) -> bool:
        limit = self.encoder.limit
        if tokens[-1] in self.eos or (limit and len(trial.tokens) + len(tokens) >= limit):
            return True
        thought = self._thought(trial, tokens)
        if thought is None:
            return len(tokens) >= self._thinking_limit
        said = tokens[thought:]
        if len(said) >= self.max_new_tokens:
            return True
        return not self.multiline and "\n" in self._decode(said).lstrip()

    def text(self, trial: Trial, tokens: list[int]) -> str:
        return self._trimmed(self._decode(self._said(trial, tokens)[0]))

    def parse(self, trial: Trial, tokens: list[int]) -> Reply:
        return self.spell(*self._said(trial, tokens))

    def spell(self, tokens: Sequence[int], thought: int = 0) -> Reply:
        whole = self._decode(tokens)
        text = self._trimmed(whole)
        lead = len(whole) - len(whole.lstrip())
        spans, start = [], 0
        for count in range(1, len(tokens) + 1):
            part = self._decode(tokens[:count])
            complete = max(common_prefix(part, whole), start)
            spans.append((start - lead, complete + (len(part) > complete) - lead))
            start = complete
        return Reply(text, thought, list(tokens), spans)

    def _said(self, trial: Trial, tokens: list[int]) -> tuple[list[int], int]:
        thought = self._thought(trial, tokens)
        thought = len(tokens) if thought is None else thought
        return [token for token in tokens[thought:] if token not in self.eos], thought

    def _trimmed(self, text: str) -> str:
        return (text if self.multiline else text.lstrip().partition("\n")[0]).strip()

    def _decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self.encoder.tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def _thought(self, trial: Trial, tokens: list[int]) -> int | None:
        """How many tokens are thinking; None while it is still going on."""
        if not self.encoder.thinks:
            return 0
        text = self._decode(tokens, special=True).lstrip()
        marks = thinking.left_open(trial.prompt)
        for known in thinking.KNOWN:
            if known.closing in text:
                return self._tokens_through(known.closing, tokens)
            # An opening mark may take several tokens to spell.
            if text and known.opening.startswith(text[: len(known.opening)]):
                marks = known
        return None if marks else 0

    def _tokens_through(self, mark: str, tokens: list[int]) -> int:
        count = len(tokens)
        while mark in self._decode(tokens[: count - 1], special=True):
            count -= 1
        return count
