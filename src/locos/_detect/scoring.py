"""Detection, from top to bottom: prefill, answer, gate, score, aggregate."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from locos._detect.detector_list import DetectorList
from locos._detectors import DETECTORS, Detector
from locos._detectors.detector import View
from locos._detectors.joint import Round
from locos._errors import LocosError
from locos._model.engine import Batch, Engine, Request
from locos._model.gradients import Corruption, estimate_ablation_effects, observe_effects
from locos._model.observing import Capture, Rows
from locos._model.prefix_cache import Prefix, PrefixCache, Reuse
from locos._names import Ablation
from locos._run.journal import Scored, TrialStore, content_key
from locos._run.own_code import checked_scores, reported
from locos._run.runner import (
    Job,
    JobBatch,
    Runner,
    condition_keys,
    reply_key,
    request_for,
    typical_reply,
)
from locos._text.batching import common_prefix
from locos._text.encoding import Encoder, Trial
from locos._text.replies import ReplyRules, gate_failure, locate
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

        return self._matches(functools.cache(text_of))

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
    prefix: Prefix


def score_rows(
    engine: Engine, cache: PrefixCache, encoder: Encoder, readings: Sequence[Reading], lens: Any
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
            captures += [collector.capture(cache, reading) for collector in collectors]
            collected += [(scores, d, reading.trial, collectors) for d in detectors]
        if "total" in readouts:
            observe_effects(engine, cache, captures)
        else:
            engine.observe(cache, captures, list(filter(None, readouts)), lens)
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

    def capture(self, cache: PrefixCache, reading: Reading) -> Capture:
        text, first = self._span.text, self._span.first
        is_past_prompt = text[: first + 1][: len(reading.trial.tokens)] == reading.trial.tokens
        before = cache.branch(reading.prefix if is_past_prompt else reading.read, text[:first])
        return Capture(before, text[first:], self._span.targets, self._read)

    def _read(self, rows: Rows) -> None:
        marks, trial = partial(self._span.marks, device=rows.alpha.device), self._span.trial
        for detector in self._detectors:
            if DETECTORS.get(detector.name) is detector:
                scores = detector.score(View(rows, detector.readout, marks))
            else:
                # Other detectors read the same tensors, so this one gets copies.
                view = View(rows, detector.readout, marks, functools.cache(torch.clone))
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


_THINKING = "the model was still thinking at the token limit"
_NO_STEP = "no output token overlaps the answer"


def measure_round(
    runner: Runner,
    trials: Sequence[Trial],
    mode: Ablation,
    calibration: Sequence[Trial],
    chosen: Sequence[int],
) -> Round:
    """Each head's effect on the gold's first token, with the ``chosen`` ablated at every position.

    Each round prefills the contexts again: all their KV caches would not fit, and this way the
    chosen heads are ablated just as `locos ablate` will ablate them.
    """
    engine, trials = runner.engine, [trial.forcing for trial in trials]
    ablation = replace(mode, heads=tuple(engine.structure.shape.heads[i] for i in chosen))
    every = replace(mode, heads=tuple(engine.structure.shape.heads))
    condition = condition_keys([ablation, every], calibration)
    contexts = [t.tokens[: lead_up_start(t, len(t.tokens) - 1)] for t in trials]
    keys = [
        content_key("joint", trial.tokens, trial.needle, len(context), trial.gold[0], condition)
        for trial, context in zip(trials, contexts, strict=True)
    ]
    stored = TrialStore(runner.journal, {name: name for name in Round._fields})

    def compute(batch: JobBatch) -> Iterator[dict[str, Any]]:
        texts, results = [contexts[i] for i in batch.indices], {}
        with engine.ablating(ablation, batch.means):
            for prefixes in batch.cache.read(texts, [*map(len, texts)], Reuse(batch.branch_points)):
                own = [batch.trials[at] for at in prefixes]
                captures = [
                    Capture(prefix, trial.tokens[len(prefix) :], trial.gold[:1])
                    for trial, prefix in zip(own, prefixes.values(), strict=True)
                ]
                needles = [trial.needle for trial in own]
                effects = estimate_ablation_effects(
                    engine, batch.cache, captures, needles, mode, batch.means
                )
                for row, at in enumerate(prefixes):
                    scores = {name: x[row].numpy() for name, x in effects._asdict().items()}
                    results[batch.keys[at]] = Scored("", None, scores=scores)
        yield stored.records(results)

    job = Job(
        f"Choosing head {len(chosen) + 1}",
        trials,
        keys,
        compute,
        # The effect of ablating every head is estimated, so even the first round needs means.
        conditions=[("", every)],
        calibration=calibration,
        prefixes=contexts,
        load=lambda _journal, key: (result := stored.get(key)) and result.scores,
    )
    (by_trial,) = runner.run(job)
    return Round(*(np.stack([each[name] for each in by_trial]) for name in Round._fields))


@dataclass
class _Pending:
    """A trial that still needs a reply, a verdict or some detector's scores."""

    key: str
    trial: Trial
    lacking: list[Detector]
    # The verdict, once there is one, and the scores that are yet to be stored.
    result: Scored | None
    is_judged: bool = True


@dataclass(frozen=True)
class Scorer:
    runner: Runner
    detector_list: DetectorList
    rules: ReplyRules
    # The gold is supplied in place of a reply, and there is no gate.
    forced: bool
    label: str = "Detecting"
    paper_gate: bool = False

    def score(self, trials: Sequence[Trial]) -> list[Scored]:
        """Each trial's verdict and scores. Only what the journal lacks is computed."""
        trials = [trial.forcing for trial in trials] if self.forced else trials
        keys = [self.key(trial) for trial in trials]
        by_key = dict(zip(keys, trials, strict=True))
        job = Job(
            self.label,
            trials,
            keys,
            self._score_batch,
            typical_reply(trials, self.rules),
            prefixes=[trial.tokens for trial in trials],
            load=lambda _journal, key: self.stored.get(key),
            is_done=lambda key: self._pending(key, by_key[key]) is None,
        )
        return self.runner.run(job)[0]

    def _score_batch(self, job_batch: JobBatch) -> Iterator[Mapping[str, Any]]:
        engine, encoder, cache = self.runner.engine, self.rules.encoder, job_batch.cache
        members = [*filter(None, map(self._pending, job_batch.keys, job_batch.trials))]
        # Causal detectors rerun the model many times on a trial, so each trial is stored at once.
        slow = [each for each in members if any(detector.causal for detector in each.lacking)]
        unread = [e for e in members if not (e.is_judged and all(d.causal for d in e.lacking))]

        # Prefill.
        requests = [self._request(each, cache) for each in unread]
        for batch in engine.read(requests, cache, job_batch.branch_points) if unread else ():
            own = [unread[index] for index in batch.indices]
            prefixes = [
                cache.branch(read, each.trial.tokens[:-1])
                for read, each in zip(batch.prefixes, own, strict=True)
            ]
            # Answer.
            self._answer(own, cache, prefixes)
            # Gate: a detector of the reply's rows counts only a trial that passes.
            readings = []
            for each, read, prefix in zip(own, batch.prefixes, prefixes, strict=True):
                said = self._gate(each)
                detectors = [d for d in each.lacking if not d.causal and (said or not d.gated)]
                readings.append(Reading(each.trial, said, detectors, read, prefix))
            # Score.
            found = score_rows(engine, cache, encoder, readings, self.detector_list.lens)
            for each, scores in zip(own, found, strict=True):
                _note(each, scores)
        if unread:
            yield self._records(unread)

        for each in slow:
            causal = [detector for detector in each.lacking if detector.causal]
            _note(each, dict(score_corrupted(engine, encoder, each.trial, causal)))
            yield self._records([each])

    def _request(self, each: _Pending, cache: PrefixCache) -> Request:
        request = request_for(each.trial, self.rules)
        if cache.can_truncate:
            return request
        # This cache cannot be truncated, so the prefill stops before the rows to be scored.
        cut = unread_from(each.lacking, self.rules.encoder, each.trial)
        return replace(request, prompt=request.prompt[: cut + 1], context=min(request.context, cut))

    def _answer(self, members: list[_Pending], cache: PrefixCache, prefixes: list[Prefix]) -> None:
        """Generate replies where there are none. A detector added later reads the stored one."""
        fresh = [i for i, each in enumerate(members) if each.result is None]
        if self.forced:
            for each in (members[i] for i in fresh):
                each.result = Scored(each.trial.probe.answers[0], None, tokens=[*each.trial.gold])
        elif fresh:
            requests = [request_for(members[i].trial, self.rules) for i in fresh]
            answers = Batch(cache, fresh, requests, [prefixes[i] for i in fresh]).answer()
            for i, answer in zip(fresh, answers, strict=True):
                text = self.rules.text(members[i].trial, answer.tokens)
                members[i].result = Scored(text, None, tokens=answer.tokens, ending=answer.ending)

    def _gate(self, each: _Pending) -> GradedReply | None:
        """The reply with the steps of its answer; or None, and the result says why."""
        result, probe = each.result, each.trial.probe
        assert result is not None
        if self.forced:
            result.answer_steps = len(result.tokens)
            return GradedReply((), result.tokens, range(len(result.tokens)))
        reply = self.rules.parse(each.trial, result.tokens)
        reason = gate_failure(result.output, probe, paper=self.paper_gate)
        reason = _THINKING if reply.thought == len(result.tokens) else reason
        span = None if reason else locate(reply.text, probe.answers)
        steps = reply.steps(span) if span else []
        result.reason, result.answer_steps = None if steps else reason or _NO_STEP, len(steps)
        return GradedReply(result.tokens[: reply.thought], reply.tokens, steps) if steps else None

    # What the journal holds of a trial.

    @cached_property
    def stored(self) -> TrialStore:
        return TrialStore(self.runner.journal, self.detector_list.labels)

    def key(self, trial: Trial) -> str:
        marked = trial.needle, trial.phrase, trial.question
        return content_key(reply_key(trial, self.rules), marked, trial.probe.answers, self.forced)

    def _pending(self, key: str, trial: Trial) -> _Pending | None:
        """What is left to do for a trial; None if the journal has all of it."""
        detectors, known = self.detector_list.by_trial, self.stored.get(key)
        if known is None:
            return _Pending(key, trial, detectors, None, is_judged=False)
        verdict = replace(known, scores={}, declined=set())
        is_gated = not self.forced and known.reason not in (_THINKING, _NO_STEP)
        if is_gated and known.reason != gate_failure(
            known.output, trial.probe, paper=self.paper_gate
        ):
            # It was graded by an older rule. The stored reply is graded and scored again.
            return _Pending(key, trial, detectors, verdict, is_judged=False)
        lacking = [
            detector
            for detector in detectors
            if not known.tried(detector.name)
            if not (detector.gated and known.reason)
        ]
        return _Pending(key, trial, lacking, verdict) if lacking else None

    def _records(self, members: list[_Pending]) -> Mapping[str, Any]:
        results = {each.key: each.result for each in members if each.result is not None}
        records = self.stored.records(results)
        for result in results.values():
            result.scores = {}
        return records


def _note(each: _Pending, found: Mapping[str, Tensor | None]) -> None:
    assert each.result is not None
    for name, scores in found.items():
        if scores is None:
            each.result.declined.add(name)
        elif scores.isfinite().all():
            each.result.scores[name] = scores.numpy()
        else:
            raise LocosError(
                f"The detector {name} gave NaN or infinity on {each.trial.probe.id}, so nothing "
                "was averaged in. Unless its formula is at fault, try --dtype bfloat16 or float32, "
                "in a new run folder."
            )
