"""Scoring trials: prefill the prompt, generate a reply, gate it, and run the detectors on it.

A *row* is one query position's attention weights. The *gate* is the test that a reply is correct.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from locos._detect.detector_list import DetectorList
from locos._detectors import DETECTORS, Detector
from locos._detectors.detector import Fitted, View
from locos._detectors.fitted import Round
from locos._errors import LocosError
from locos._model.answering import Batch, Request
from locos._model.engine import Engine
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
    gold_request,
    reply_key,
    request_for,
    typical_reply,
)
from locos._text.batching import common_prefix
from locos._text.encoding import Encoder, Trial
from locos._text.replies import ReplyRules, gate_failure, locate
from locos._text.words import find

_PROMPT_END_ROWS = 8
# The lead-up is the rows from the question to the answer. A limit keeps its backward pass short.
_MAX_LEAD_UP = 64
# Two reasons for failing the gate that cannot be worked out again from the reply's text.
_STILL_THINKING = "the model was still thinking at the token limit"
_NO_ANSWER_TOKEN = "no output token overlaps the answer"


class GradedReply(NamedTuple):
    """A reply that passed the gate."""

    thinking: Sequence[int]
    tokens: Sequence[int]
    # The indices in ``tokens`` of the answer.
    steps: Sequence[int]


class PrefilledTrial(NamedTuple):
    """A trial whose prompt is in the prefix cache, and the detectors that are to score it."""

    trial: Trial
    # None if it failed the gate.
    reply: GradedReply | None
    detectors: Sequence[Detector]
    # The prompt as it was prefilled, which may stop before the rows to be scored.
    prefill: Prefix
    # All of the prompt but its last token.
    prompt: Prefix


@dataclass
class _Pending:
    """A trial that still needs a reply, a grade or some detector's scores."""

    key: str
    trial: Trial
    # Those whose scores are missing.
    detectors: list[Detector]
    # None until there is a reply. It holds only the scores that are not yet in the journal.
    result: Scored | None
    is_graded: bool

    def add_scores(self, by_detector: Mapping[str, Tensor | None]) -> None:
        assert self.result is not None
        for name, scores in by_detector.items():
            if scores is None:
                self.result.declined.add(name)
            elif scores.isfinite().all():
                self.result.scores[name] = scores.numpy()
            else:
                raise LocosError(
                    f"The detector {name} gave NaN or infinity on {self.trial.probe.id}, so "
                    "nothing was averaged in. Unless its formula is at fault, try --dtype bfloat16 "
                    "or float32, in a new run folder."
                )


@dataclass(frozen=True)
class Scorer:
    """Runs the detectors that score each trial by itself, which is all but the fitted ones."""

    runner: Runner
    detector_list: DetectorList
    rules: ReplyRules
    # Teacher forcing: the gold answer stands in for a reply, and there is no gate.
    forced: bool
    paper_gate: bool = False

    def score(self, trials: Sequence[Trial]) -> list[Scored]:
        """Each trial's reply, grade and scores. Only what the journal lacks is computed."""
        trials = [trial.forcing for trial in trials] if self.forced else trials
        keys = [self.key(trial) for trial in trials]
        by_key = dict(zip(keys, trials, strict=True))
        job = Job(
            "Detecting",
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
        engine, cache = self.runner.engine, job_batch.cache
        pending = list(filter(None, map(self._pending, job_batch.keys, job_batch.trials)))
        to_prefill = [
            each
            for each in pending
            if not each.is_graded or any(not detector.causal for detector in each.detectors)
        ]
        if to_prefill:
            requests = [self._prefill_request(each, cache) for each in to_prefill]
            for batch in engine.read(requests, cache, job_batch.branch_points):
                prefilled = [to_prefill[i] for i in batch.indices]
                self._answer_and_score(prefilled, cache, batch.prefixes)
            yield self._records(to_prefill)

        # Causal detectors run the model many times on a trial, so each trial is stored when done.
        for each in pending:
            if causal := [detector for detector in each.detectors if detector.causal]:
                each.add_scores(score_corrupted(engine, self.rules.encoder, each.trial, causal))
                yield self._records([each])

    def _prefill_request(self, each: _Pending, cache: PrefixCache) -> Request:
        request = request_for(each.trial, self.rules)
        if cache.can_truncate:
            return request
        # This cache cannot be truncated, so the prefill stops before the rows to be scored.
        end = _first_scored_position(each.detectors, self.rules.encoder, each.trial)
        return replace(request, prompt=request.prompt[: end + 1], context=min(request.context, end))

    def _answer_and_score(
        self, pending: list[_Pending], cache: PrefixCache, prefills: list[Prefix]
    ) -> None:
        prompts = [
            cache.branch(prefill, each.trial.tokens[:-1])
            for prefill, each in zip(prefills, pending, strict=True)
        ]
        self._answer(pending, cache, prompts)
        trials = []
        for each, prefill, prompt in zip(pending, prefills, prompts, strict=True):
            assert each.result is not None
            reply = self.gate(each.trial, each.result) or self._reference_reply(each)
            detectors = [d for d in each.detectors if not d.causal and (reply or not d.gated)]
            trials.append(PrefilledTrial(each.trial, reply, detectors, prefill, prompt))
        engine, encoder, lens = self.runner.engine, self.rules.encoder, self.detector_list.lens
        for each, scores in zip(
            pending, score_rows(engine, cache, encoder, trials, lens), strict=True
        ):
            each.add_scores(scores)

    def _answer(self, pending: list[_Pending], cache: PrefixCache, prompts: list[Prefix]) -> None:
        """Generate the missing replies. A detector that is added later uses the stored one."""
        if not (new := [i for i, each in enumerate(pending) if each.result is None]):
            return
        request = gold_request if self.forced else partial(request_for, rules=self.rules)
        requests = [request(pending[i].trial) for i in new]
        answers = Batch(cache, new, requests, [prompts[i] for i in new]).answer()
        for i, answer in zip(new, answers, strict=True):
            trial = pending[i].trial
            if self.forced:
                result = Scored(trial.probe.answers[0], None, tokens=[*trial.gold])
            else:
                text = self.rules.text(trial, answer.tokens)
                result = Scored(text, None, tokens=answer.tokens, ending=answer.ending)
            if not (trial.before_gold or self.rules.encoder.thinks):
                result.gold_logprob = answer.gold_logprob
            pending[i].result = result

    def gate(self, trial: Trial, result: Scored) -> GradedReply | None:
        return gate(self.rules, trial, result, forced=self.forced, paper=self.paper_gate)

    def _reference_reply(self, each: _Pending) -> GradedReply | None:
        """The other model's correct reply, teacher-forced after this model's own thinking."""
        result, probe = each.result, each.trial.probe
        assert result is not None
        if not (text := self._reference(each.trial)) or result.reason == _STILL_THINKING:
            return None
        tokens = self.rules.encoder.encode(replace(probe, answers=(text,))).gold
        reply, thought = self.rules.supplied(tokens), self.rules.parse(each.trial, result.tokens)
        steps = reply.steps(span) if (span := locate(reply.text, probe.answers)) else []
        return GradedReply(result.tokens[: thought.thought], tokens, steps) if steps else None

    def _reference(self, trial: Trial) -> str | None:
        return (self.detector_list.references or {}).get(trial.probe.id)

    @cached_property
    def stored(self) -> TrialStore:
        return TrialStore(self.runner.journal, self.detector_list.labels)

    def key(self, trial: Trial) -> str:
        marked = trial.needle, trial.phrase, trial.question
        return content_key(reply_key(trial, self.rules), marked, trial.probe.answers, self.forced)

    def _pending(self, key: str, trial: Trial) -> _Pending | None:
        """What is left to do for a trial; None if the journal has all of it."""
        detectors = [d for d in self.detector_list.detectors.values() if not isinstance(d, Fitted)]
        if (stored := self.stored.get(key)) is None:
            return _Pending(key, trial, detectors, None, is_graded=False)
        result = replace(stored, scores={}, declined=set())
        can_regrade = not self.forced and stored.reason not in (_STILL_THINKING, _NO_ANSWER_TOKEN)
        if can_regrade and stored.reason != gate_failure(
            stored.output, trial.probe, paper=self.paper_gate
        ):
            # It was graded by an older rule, so the stored reply is graded and scored again.
            return _Pending(key, trial, detectors, result, is_graded=False)
        untried = (detector for detector in detectors if not stored.tried(detector.name))
        is_gated_out = stored.reason and not self._reference(trial)
        missing = [detector for detector in untried if not (detector.gated and is_gated_out)]
        return _Pending(key, trial, missing, result, is_graded=True) if missing else None

    def _records(self, pending: list[_Pending]) -> Mapping[str, Any]:
        """The journal's records. The scores are then cleared, so that none is stored twice."""
        results = {each.key: each.result for each in pending if each.result is not None}
        records = self.stored.records(results)
        for result in results.values():
            result.scores = {}
        return records


def gate(
    rules: ReplyRules, trial: Trial, result: Scored, *, forced: bool, paper: bool = False
) -> GradedReply | None:
    """Grade the reply. If it fails, this returns None and sets ``result.reason``."""
    if forced:
        result.answer_steps = len(result.tokens)
        return GradedReply((), result.tokens, range(len(result.tokens)))
    reply = rules.parse(trial, result.tokens)
    reason = gate_failure(result.output, trial.probe, paper=paper)
    reason = _STILL_THINKING if reply.thought == len(result.tokens) else reason
    span = None if reason else locate(reply.text, trial.probe.answers)
    steps = reply.steps(span) if span else []
    result.reason = None if steps else reason or _NO_ANSWER_TOKEN
    result.answer_steps = len(steps)
    return GradedReply(result.tokens[: reply.thought], reply.tokens, steps) if steps else None


# Detectors that look at attention rows.


def score_rows(
    engine: Engine,
    cache: PrefixCache,
    encoder: Encoder,
    trials: Sequence[PrefilledTrial],
    lens: Any,
) -> list[dict[str, Tensor | None]]:
    """For each trial, each detector's scores. Detectors of the same rows share a forward pass."""
    results: list[dict[str, Tensor | None]] = [{} for _ in trials]
    for key in dict.fromkeys(_pass_key(d) for each in trials for d in each.detectors):
        captures, unfinished, readouts = [], [], set()
        for each, result in zip(trials, results, strict=True):
            if not (detectors := [d for d in each.detectors if _pass_key(d) == key]):
                continue
            readouts |= {detector.readout for detector in detectors if detector.readout}
            spans = _row_spans(detectors[0], encoder, each.trial, each.reply)
            captures += [_capture(cache, each, span, detectors) for span in spans]
            unfinished += [(result, detector, each.trial, spans) for detector in detectors]
        if "total" in readouts:
            observe_effects(engine, cache, captures)
        else:
            engine.observe(cache, captures, list(readouts), lens)
        for result, detector, trial, spans in unfinished:
            # A second span is the null question's, whose scores are subtracted.
            parts = [_all_layers(span.scores[detector.name]) for span in spans]
            result[detector.name] = (
                _finish(detector, trial, parts[0] - sum(parts[1:])) if parts else None
            )
    return results


def _pass_key(detector: Detector) -> tuple[str, bool, str | None]:
    return detector.rows, detector.readout == "total", detector.null_question


def _capture(
    cache: PrefixCache, prefilled: PrefilledTrial, span: RowSpan, detectors: Sequence[Detector]
) -> Capture:
    """Asks a forward pass for the span's rows, which the detectors score layer by layer."""

    def score_layer(rows: Rows) -> None:
        masks = partial(span.mask, device=rows.alpha.device)
        for detector in detectors:
            if DETECTORS.get(detector.name) is detector:
                scores = detector.score(View(rows, detector.readout, masks))
            else:
                # Other detectors read the same tensors, so the user's own gets copies.
                view = View(rows, detector.readout, masks, functools.cache(torch.clone))
                with reported(f"The detector {detector.name} failed on {span.trial.probe.id}"):
                    scores = checked_scores(detector.score(view), len(rows.alpha))
            span.scores.setdefault(detector.name, []).append(scores)

    text, first, prompt = span.text, span.first, prefilled.trial.tokens
    follows_prompt = first + 1 >= len(prompt) and text[: len(prompt)] == prompt
    prefix = cache.branch(prefilled.prompt if follows_prompt else prefilled.prefill, text[:first])
    return Capture(prefix, text[first:], span.targets, score_layer)


def _all_layers(layers: Sequence[Tensor]) -> Tensor:
    """The layers' scores as one vector, fetched from the device in one transfer."""
    return torch.cat([layer.to(layers[0].device, torch.float32) for layer in layers]).cpu()


def _finish(detector: Detector, trial: Trial, scores: Tensor) -> Tensor | None:
    chance, heads = len(trial.needle) / len(trial.tokens), len(scores)
    with reported(f"The detector {detector.name} failed on {trial.probe.id}, in finish"):
        finished = detector.finish(scores, chance) if detector.finish else scores
        return None if finished is None else checked_scores(finished, heads).cpu()


def _row_spans(
    detector: Detector, encoder: Encoder, trial: Trial, reply: GradedReply | None
) -> list[RowSpan]:
    """The rows that the detector scores, then those of its null question. There may be none."""
    if detector.rows == "prompt-end":
        return [RowSpan(encoder, trial, trial.tokens, max(len(trial.tokens) - _PROMPT_END_ROWS, 0))]
    if detector.rows == "question":
        trials = [trial] if trial.question else []
        if trials and detector.null_question:
            trials.append(encoder.encode(replace(trial.probe, question=detector.null_question)))
        return [RowSpan(encoder, t, t.tokens[: t.question[-1] + 1], t.question[0]) for t in trials]
    assert reply is not None
    thinking, tokens, steps = reply
    if detector.rows == "reply":
        text = (*trial.tokens, *thinking, *tokens[:-1])
        return [RowSpan(encoder, trial, text, len(text) - len(tokens), tokens, steps)]
    answer = tokens[steps[0] : steps[-1] + 1]
    text = (*trial.tokens, *thinking, *tokens[: steps[-1]])
    first = _lead_up_start(trial, len(text) - len(answer))
    return [RowSpan(encoder, trial, text, first, answer, range(len(answer)))]


def _lead_up_start(trial: Trial, answer_row: int) -> int:
    """The lead-up's first row, given the row that predicts the answer's first token."""
    return min(max(answer_row - _MAX_LEAD_UP, trial.context, trial.needle[-1] + 1), answer_row)


def _first_scored_position(detectors: Sequence[Detector], encoder: Encoder, trial: Trial) -> int:
    """The first prompt position that any of the detectors may need in its own forward pass."""
    # The spans start earliest if the reply begins with the answer.
    reply = GradedReply((), trial.gold[:1], [0])
    spans = [s for d in detectors if not d.causal for s in _row_spans(d, encoder, trial, reply)]
    starts = (min(span.first, common_prefix(span.text, trial.tokens)) for span in spans)
    return min([len(trial.tokens) - 1, *starts])


@dataclass(frozen=True)
class RowSpan:
    """The attention rows of ``text`` from ``first`` on. The last ones predict ``targets``."""

    encoder: Encoder
    trial: Trial
    text: tuple[int, ...]
    first: int
    targets: Sequence[int] = ()
    # The indices in ``targets`` of the answer.
    steps: Sequence[int] = ()
    # By detector, each layer's scores on these rows. The forward pass fills it in.
    scores: dict[str, list[Tensor]] = field(default_factory=dict)
    _masks: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict)

    def mask(self, name: str, device: torch.device) -> Tensor:
        """A mask for a ``View``, built on first use by the method of that name below."""
        if (name, device) not in self._masks:
            self._masks[name, device] = getattr(self, name)().to(device)
        return self._masks[name, device]

    def needle_positions(self) -> Tensor:
        return torch.tensor(self.trial.needle)

    def needle(self) -> Tensor:
        return _bool_mask(len(self.text), self.trial.needle)

    def phrase(self) -> Tensor:
        return _bool_mask(len(self.text), self.trial.phrase)

    def answer(self) -> Tensor:
        rows = len(self.text) - self.first
        return _bool_mask(rows, [rows - len(self.targets) + step for step in self.steps])

    def spells_answer(self) -> Tensor:
        trial = self.trial
        mentions = [
            (start + a, start + b)
            for start, end in trial.evidence
            for answer in trial.probe.answers
            for a, b in find(trial.prompt[start:end], answer, whole=True)
        ]
        _, spans = self.encoder.encode_with_offsets(trial.probe)
        overlapping = [
            j for j in trial.needle if any(spans[j][0] < b and spans[j][1] > a for a, b in mentions)
        ]
        return _bool_mask(len(self.text), overlapping)

    def same_id(self) -> Tensor:
        return self._phrase_matches(lambda token: token)

    def same_text(self) -> Tensor:
        def text_of(token: int) -> str | int:
            text = self.encoder.piece(token).strip()
            # Whitespace and the pieces of a split character have no text to compare.
            return text if text and "\ufffd" not in text else token

        return self._phrase_matches(functools.cache(text_of))

    def _phrase_matches(self, key: Callable[[int], object]) -> Tensor:
        """[rows, positions]: where the phrase has the token that the row predicts, by ``key``."""
        phrase = list(self.trial.phrase)
        predicted = [*self.text[self.first + 1 :], *self.targets[-1:]]
        matches = torch.zeros(len(self.text) - self.first, len(self.text), dtype=torch.bool)
        for row, token in zip(matches, predicted, strict=False):
            row[phrase] = torch.tensor([key(self.text[j]) == key(token) for j in phrase])
        return matches


def _bool_mask(size: int, indices: Sequence[int]) -> Tensor:
    mask = torch.zeros(size, dtype=torch.bool)
    mask[list(indices)] = True
    return mask


# Detectors that intervene in the model: the causal ones, and the joint ones.


def score_corrupted(
    engine: Engine, encoder: Encoder, trial: Trial, detectors: Sequence[Detector]
) -> dict[str, Tensor | None]:
    """Run causal detectors on the trial, with full stops in place of its needle's tokens."""
    trial, stop = trial.forcing, encoder.tokenizer.encode(".", add_special_tokens=False)[-1]
    corruption = Corruption(engine, trial.tokens, trial.needle, stop, trial.gold[0])
    return {d.name: _finish(d, trial, _all_layers(d.score(corruption))) for d in detectors}


def measure_round(
    runner: Runner,
    trials: Sequence[Trial],
    mode: Ablation,
    calibration: Sequence[Trial],
    chosen: Sequence[int],
) -> Round:
    """Each head's effect on the answer's first token, with the ``chosen`` heads ablated.

    Each round of a joint detector prefills the contexts again. All their KV caches would not fit,
    and this way the chosen heads are ablated at every position, as `locos ablate` will do it.
    """
    engine, trials = runner.engine, [trial.forcing for trial in trials]
    heads = engine.structure.shape.heads
    ablation = replace(mode, heads=tuple(heads[i] for i in chosen))
    every_head = replace(mode, heads=tuple(heads))
    condition = condition_keys([ablation, every_head], calibration)
    contexts = [t.tokens[: _lead_up_start(t, len(t.tokens) - 1)] for t in trials]
    keys = [
        content_key("joint", trial.tokens, trial.needle, len(context), trial.gold[0], condition)
        for trial, context in zip(trials, contexts, strict=True)
    ]
    stored = TrialStore(runner.journal, {name: name for name in Round._fields})

    def compute(batch: JobBatch) -> Iterator[dict[str, Any]]:
        texts, results = [contexts[i] for i in batch.indices], {}
        with engine.ablating(ablation, batch.means):
            for prefixes in batch.cache.read(texts, [*map(len, texts)], Reuse(batch.branch_points)):
                captures = [
                    Capture(prefix, batch.trials[i].tokens[len(prefix) :], batch.trials[i].gold[:1])
                    for i, prefix in prefixes.items()
                ]
                needles = [batch.trials[i].needle for i in prefixes]
                effects = estimate_ablation_effects(
                    engine, batch.cache, captures, needles, mode, batch.means
                )
                for row, i in enumerate(prefixes):
                    scores = {name: x[row].numpy() for name, x in effects._asdict().items()}
                    results[batch.keys[i]] = Scored("", None, scores=scores)
        yield stored.records(results)

    job = Job(
        f"Choosing head {len(chosen) + 1}",
        trials,
        keys,
        compute,
        # The effect of ablating every head is estimated, so even the first round needs means.
        conditions=[("", every_head)],
        calibration=calibration,
        prefixes=contexts,
        load=lambda _journal, key: (result := stored.get(key)) and result.scores,
    )
    (by_trial,) = runner.run(job)
    return Round(*(np.stack([each[name] for each in by_trial]) for name in Round._fields))
