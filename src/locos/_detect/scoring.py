"""Detection, from top to bottom: prefill, answer, gate, score, aggregate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from locos._detect.detector_list import DetectorList
from locos._detect.passes import (
    GradedReply,
    Reading,
    lead_up_start,
    score_corrupted,
    score_rows,
    unread_from,
)
from locos._detect.pilot import run_pilot
from locos._detect.ranking import Accumulator, Detected
from locos._detectors import Detector
from locos._detectors.joint import Round
from locos._errors import LocosError
from locos._model.edits import ablating
from locos._model.engine import Batch, Request
from locos._model.observing import Capture
from locos._model.patching import fade
from locos._model.prefix_cache import Prefix, PrefixCache, Reuse
from locos._names import Ablation
from locos._run.journal import Scored, TrialStore, content_key
from locos._run.runner import (
    Job,
    JobBatch,
    Runner,
    condition_keys,
    reply_job,
    reply_key,
    request_for,
    typical_reply,
)
from locos._run.sources import ProbeSource
from locos._text.encoding import Trial
from locos._text.grading import gate, locate
from locos._text.probe import without_evidence
from locos._text.replies import ReplyRules

# Without --trials, detection goes on in rounds of this many trials until the ranking is stable.
ROUND = 64
CONTROL_TRIALS = 32
_THINKING = "the model was still thinking at the token limit"
_NO_STEP = "no output token overlaps the answer"


def detect(
    runner: Runner,
    detector_list: DetectorList,
    source: ProbeSource,
    further: Sequence[ProbeSource] = (),
    at_least: int = 0,
) -> Detected:
    """Score every head on a source's probes, and then on each further set."""
    found = _accumulator(runner, detector_list, source, at_least, with_control=True).detected()
    for other in further if found.detection.detectors else ():
        found.add_set(_accumulator(runner, detector_list, other, 0, with_control=False))
    return found


def _accumulator(
    runner: Runner,
    detector_list: DetectorList,
    source: ProbeSource,
    at_least: int,
    *,
    with_control: bool,
) -> Accumulator:
    settings = source.settings
    encoder = runner.encoder(thinks=settings.thinking)
    pilot = run_pilot(runner, source, encoder)
    source, rules = source.after(pilot), source.rules(encoder)
    probes = source.probes("detection", encoder, source.trial_count)
    is_paper = settings.preset == "paper"
    scorer = Scorer(
        runner, detector_list, runner.with_eos(rules), settings.forced, paper_gate=is_paper
    )
    accumulator = Accumulator(
        source, detector_list, pilot, runner.engine.structure.shape, len(probes)
    )

    size = ROUND if source.stops_early else len(probes)
    for first in range(0, len(probes), size):
        trials = encoder.encode_all(probes[first : first + size])
        accumulator.add(trials, scorer.score(trials))
        if at_least <= first + size < len(probes) and accumulator.is_stable():
            break

    # If no trial passed, a joint detector runs only where the user named it. It needs no gate.
    for joint in (
        detector_list.joint if accumulator.passed or not detector_list.offers_joint else ()
    ):
        scored = encoder.encode_all(probes[: len(accumulator.records)])
        calibration = source.calibration(encoder) if joint.ablation.needs_means else []
        measure = partial(measure_round, runner, scored, joint.ablation, calibration)
        accumulator.add_joint(joint.name, *joint.score(measure))

    if with_control and accumulator.passed and not settings.forced:
        bare = without_evidence(probes[: len(accumulator.records)])[:CONTROL_TRIALS]
        (replies,) = runner.run(reply_job("No needle", encoder.encode_all(bare), rules))
        accumulator.add_control(bare, replies)
    return accumulator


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
        with ablating(engine.structure, ablation, batch.means):
            for roots in batch.cache.read(texts, [*map(len, texts)], Reuse(batch.branch_points)):
                own = [batch.trials[at] for at in roots]
                captures = [
                    Capture(root, trial.tokens[len(root) :], trial.gold[:1])
                    for trial, root in zip(own, roots.values(), strict=True)
                ]
                needles = [trial.needle for trial in own]
                effects = fade(engine, batch.cache, captures, needles, mode, batch.means)
                for row, at in enumerate(roots):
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
        engine, encoder, store = self.runner.engine, self.rules.encoder, job_batch.cache
        members = [*filter(None, map(self._pending, job_batch.keys, job_batch.trials))]
        # Causal detectors rerun the model many times on a trial, so each trial is stored at once.
        slow = [each for each in members if any(detector.causal for detector in each.lacking)]
        unread = [e for e in members if not (e.is_judged and all(d.causal for d in e.lacking))]

        # Prefill.
        requests = [self._request(each, store) for each in unread]
        for batch in engine.read(requests, store, job_batch.branch_points) if unread else ():
            own = [unread[index] for index in batch.indices]
            roots = [
                store.branch(read, each.trial.tokens[:-1])
                for read, each in zip(batch.roots, own, strict=True)
            ]
            # Answer.
            self._answer(own, store, roots)
            # Gate: a detector of the reply's rows counts only a trial that passes.
            readings = []
            for each, read, root in zip(own, batch.roots, roots, strict=True):
                said = self._gate(each)
                detectors = [d for d in each.lacking if not d.causal and (said or not d.gated)]
                readings.append(Reading(each.trial, said, detectors, read, root))
            # Score.
            found = score_rows(engine, store, encoder, readings, self.detector_list.lens)
            for each, scores in zip(own, found, strict=True):
                _note(each, scores)
        if unread:
            yield self._records(unread)

        for each in slow:
            causal = [detector for detector in each.lacking if detector.causal]
            _note(each, dict(score_corrupted(engine, encoder, each.trial, causal)))
            yield self._records([each])

    def _request(self, each: _Pending, store: PrefixCache) -> Request:
        request = request_for(each.trial, self.rules)
        if store.cuts_back:
            return request
        # This cache cannot be truncated, so the prefill stops before the rows to be scored.
        cut = unread_from(each.lacking, self.rules.encoder, each.trial)
        return replace(request, prompt=request.prompt[: cut + 1], context=min(request.context, cut))

    def _answer(self, members: list[_Pending], store: PrefixCache, roots: list[Prefix]) -> None:
        """Generate replies where there are none. A detector added later reads the stored one."""
        fresh = [i for i, each in enumerate(members) if each.result is None]
        if self.forced:
            for each in (members[i] for i in fresh):
                each.result = Scored(each.trial.probe.answers[0], None, tokens=[*each.trial.gold])
        elif fresh:
            requests = [request_for(members[i].trial, self.rules) for i in fresh]
            answers = Batch(store, fresh, requests, [roots[i] for i in fresh]).answer()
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
        reason = gate(result.output, probe, paper=self.paper_gate)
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
        if is_gated and known.reason != gate(known.output, trial.probe, paper=self.paper_gate):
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
