"""Which query positions (rows of attention) each detector scores, and the passes that give them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from locos._detectors import DETECTORS, Detector
from locos._detectors.detector import View
from locos._model.engine import Engine
from locos._model.gradients import observe_effects
from locos._model.observing import Capture, Rows, observe
from locos._model.patching import Corruption
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._run.own_code import checked_scores, reported
from locos._text.batching import common_prefix
from locos._text.encoding import Encoder, Trial
from locos._text.words import find

PROMPT_END_ROWS = 8
# A lead-up is the rows from the question to the answer. This limit keeps its backward pass short.
LEAD = 64


class GradedReply(NamedTuple):
    """A reply that passed the gate."""

    thinking: Sequence[int]
    tokens: Sequence[int]
    # Which of the tokens are the answer.
    steps: Sequence[int]


@dataclass(frozen=True)
class RowSpan:
    """The rows of a text from ``first`` on. The last ones predict ``targets``."""

    encoder: Encoder
    trial: Trial
    text: tuple[int, ...]
    first: int
    targets: Sequence[int] = ()
    # Which of the targets are the answer.
    steps: Sequence[int] = ()
    _marks: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict)

    def marks(self, name: str, device: torch.device) -> Tensor:
        """A mask that a ``View`` offers, such as the needle's. It is built when first asked for."""
        if (name, device) not in self._marks:
            self._marks[name, device] = getattr(self, f"_{name}")().to(device)
        return self._marks[name, device]

    def _needle_positions(self) -> Tensor:
        return torch.tensor(self.trial.needle)

    def _needle(self) -> Tensor:
        return _mask(len(self.text), self.trial.needle)

    def _phrase(self) -> Tensor:
        return _mask(len(self.text), self.trial.phrase)

    def _answer(self) -> Tensor:
        rows = len(self.text) - self.first
        return _mask(rows, [rows - len(self.targets) + step for step in self.steps])

    def _spells_answer(self) -> Tensor:
        trial = self.trial
        mentions = [
            (start + a, start + b)
            for start, end in trial.evidence
            for answer in trial.probe.answers
            for a, b in find(trial.prompt[start:end], answer, whole=True)
        ]
        _, spans = self.encoder.encode_with_offsets(trial.probe)
        spelling = [
            j for j in trial.needle if any(spans[j][0] < b and spans[j][1] > a for a, b in mentions)
        ]
        return _mask(len(self.text), spelling)

    def _same_id(self) -> Tensor:
        return self._matches(lambda token: token)

    def _same_text(self) -> Tensor:
        def text_of(token: int) -> str | int:
            text = self.encoder.piece(token).strip()
            # Whitespace and the pieces of a split character have no text to compare.
            return text if text and "\ufffd" not in text else token

        return self._matches(cache(text_of))

    def _matches(self, form: Any) -> Tensor:
        phrase, predicted = (
            list(self.trial.phrase),
            [*self.text[self.first + 1 :], *self.targets[-1:]],
        )
        found = torch.zeros(len(self.text) - self.first, len(self.text), dtype=torch.bool)
        for row, token in zip(found, predicted, strict=False):
            row[phrase] = torch.tensor([form(self.text[j]) == form(token) for j in phrase])
        return found


def row_spans(
    detector: Detector, encoder: Encoder, trial: Trial, said: GradedReply | None
) -> list[RowSpan]:
    """The rows that it scores, then those of its null question. Empty if the trial has none."""
    end, of = len(trial.tokens), partial(RowSpan, encoder)
    if detector.rows == "prompt-end":
        return [of(trial, trial.tokens, max(end - PROMPT_END_ROWS, 0))]
    if detector.rows == "question":
        asked = [trial] if trial.question else []
        if asked and detector.null_question:
            asked.append(encoder.encode(replace(trial.probe, question=detector.null_question)))
        return [of(t, t.tokens[: t.question[-1] + 1], t.question[0]) for t in asked]
    assert said is not None
    if detector.rows == "reply":
        text = (*trial.tokens, *said.thinking, *said.tokens[:-1])
        return [of(trial, text, len(text) - len(said.tokens), said.tokens, said.steps)]
    answer = said.tokens[said.steps[0] : said.steps[-1] + 1]
    text = (*trial.tokens, *said.thinking, *said.tokens[: said.steps[-1]])
    first = lead_up_start(trial, len(text) - len(answer))
    return [of(trial, text, first, answer, range(len(answer)))]


def lead_up_start(trial: Trial, answering: int) -> int:
    """The lead-up's first row, given the row that predicts the answer's first token."""
    return min(max(answering - LEAD, trial.context, trial.needle[-1] + 1), answering)


def unread_from(detectors: Sequence[Detector], encoder: Encoder, trial: Trial) -> int:
    """The first prompt position that any of the detectors may need in its own forward pass."""
    at_once = GradedReply((), trial.gold[:1], [0])
    found = [s for d in detectors if not d.causal for s in row_spans(d, encoder, trial, at_once)]
    starts = (min(s.first, common_prefix(s.text, trial.tokens)) for s in found)
    return min([len(trial.tokens) - 1, *starts])


class Reading(NamedTuple):
    """One trial, and the detectors that are to score it."""

    trial: Trial
    said: GradedReply | None
    detectors: Sequence[Detector]
    # The trial's cached prompt: up to ``unread_from``, and up to its last token.
    read: Prefix
    root: Prefix


def score_rows(
    engine: Engine, store: PrefixCache, encoder: Encoder, readings: Sequence[Reading], lens: Any
) -> list[dict[str, Tensor | None]]:
    """For each trial, each detector's scores. Those that read the same rows share a pass."""
    found: list[dict[str, Tensor | None]] = [{} for _ in readings]
    for kind in dict.fromkeys(_pass_of(d) for reading in readings for d in reading.detectors):
        captures, collected, readouts = [], [], set()
        for reading, scores in zip(readings, found, strict=True):
            if not (detectors := [d for d in reading.detectors if _pass_of(d) == kind]):
                continue
            readouts |= {detector.readout for detector in detectors}
            own = row_spans(detectors[0], encoder, reading.trial, reading.said)
            collectors = [_Collector(span, detectors) for span in own]
            captures += [collector.capture(store, reading) for collector in collectors]
            collected += [(scores, d, reading.trial, collectors) for d in detectors]
        if "total" in readouts:
            observe_effects(engine, store, captures)
        else:
            observe(engine, store, captures, list(filter(None, readouts)), lens)
        for scores, detector, trial, collectors in collected:
            parts = [_joined(collector.layers[detector.name]) for collector in collectors]
            scores[detector.name] = (
                _finished(detector, trial, parts[0] - sum(parts[1:])) if parts else None
            )
    return found


def score_corrupted(
    engine: Engine, encoder: Encoder, trial: Trial, detectors: Sequence[Detector]
) -> Iterator[tuple[str, Tensor | None]]:
    trial, stop = trial.forcing, encoder.tokenizer.encode(".", add_special_tokens=False)[-1]
    corruption = Corruption(engine, trial.tokens, trial.needle, stop, trial.gold[0])
    for detector in detectors:
        yield detector.name, _finished(detector, trial, _joined(detector.score(corruption)))


class _Collector:
    """Shows a span's rows to some detectors, layer by layer."""

    def __init__(self, span: RowSpan, detectors: Sequence[Detector]) -> None:
        self._span, self._detectors = span, detectors
        self.layers: dict[str, list[Tensor]] = {detector.name: [] for detector in detectors}

    def capture(self, store: PrefixCache, reading: Reading) -> Capture:
        text, first = self._span.text, self._span.first
        is_past_prompt = text[: first + 1][: len(reading.trial.tokens)] == reading.trial.tokens
        before = store.branch(reading.root if is_past_prompt else reading.read, text[:first])
        return Capture(before, text[first:], self._span.targets, self._read)

    def _read(self, rows: Rows) -> None:
        marks, trial = partial(self._span.marks, device=rows.alpha.device), self._span.trial
        for detector in self._detectors:
            if DETECTORS.get(detector.name) is detector:
                scores = detector.score(View(rows, detector.readout, marks))
            else:
                # Other detectors read the same tensors, so this one gets copies.
                view = View(rows, detector.readout, marks, cache(torch.clone))
                with reported(f"The detector {detector.name} failed on {trial.probe.id}"):
                    scores = checked_scores(detector.score(view), len(rows.alpha))
            self.layers[detector.name].append(scores)


def _pass_of(detector: Detector) -> tuple[str, bool, str | None]:
    return detector.rows, detector.readout == "total", detector.null_question


def _finished(detector: Detector, trial: Trial, scores: Tensor) -> Tensor | None:
    chance, heads = len(trial.needle) / len(trial.tokens), len(scores)
    with reported(f"The detector {detector.name} failed on {trial.probe.id}, in finish"):
        finished = detector.finish(scores, chance) if detector.finish else scores
        return None if finished is None else checked_scores(finished, heads).cpu()


def _joined(layers: Sequence[Tensor]) -> Tensor:
    """The layers' heads side by side, fetched from the device at once."""
    return torch.cat([layer.to(layers[0].device, torch.float32) for layer in layers]).cpu()


def _mask(size: int, chosen: Sequence[int]) -> Tensor:
    mask = torch.zeros(size, dtype=torch.bool)
    mask[list(chosen)] = True
    return mask
