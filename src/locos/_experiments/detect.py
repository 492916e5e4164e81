"""Detection, from top to bottom: prefill, answer, gate, score, aggregate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from locos._detectors import Detector
from locos._errors import LocosError
from locos._experiments.detected import Detected, Tally
from locos._experiments.joint import measure_round
from locos._experiments.passes import Reading, Said, score_corrupted, score_rows, unread_from
from locos._experiments.pilot import run_pilot
from locos._experiments.roster import Roster
from locos._experiments.runner import Runner, reply_key, request_for, typical_reply
from locos._experiments.sources import ProbeSource
from locos._model.engine import Batch, Request
from locos._model.stores import Prefix, Store
from locos._probes.probe import without_evidence
from locos._run.journal import content_key
from locos._run.trial_store import Scored, TrialStore
from locos._trials.encoding import Trial
from locos._trials.grading import gate, locate
from locos._trials.packing import pack, trunks
from locos._trials.replies import ReplyRules

# Left to itself, detection goes on in rounds of this many trials until the ranking is stable.
ROUND = 64
CONTROL_TRIALS = 32
_THINKING = "the model was still thinking at the token limit"
_NO_STEP = "no output token overlaps the answer"


def detect(
    runner: Runner,
    roster: Roster,
    source: ProbeSource,
    further: Sequence[ProbeSource] = (),
    at_least: int = 0,
) -> Detected:
    """Score every head on a source's probes, and then on each further set."""
    found = _tally(runner, roster, source, at_least, with_control=True).detected()
    for other in further if found.detection.detectors else ():
        found.add_set(_tally(runner, roster, other, 0, with_control=False))
    return found


def _tally(
    runner: Runner, roster: Roster, source: ProbeSource, at_least: int, *, with_control: bool
) -> Tally:
    settings = source.settings
    encoder = runner.encoder(thinks=settings.thinking)
    pilot = run_pilot(runner, source, encoder)
    source, rules = source.after(pilot), source.rules(encoder)
    probes = source.probes("detection", encoder, source.trial_count)
    is_paper = settings.preset == "paper"
    scorer = Scorer(runner, roster, runner.with_eos(rules), settings.forced, paper_gate=is_paper)
    tally = Tally(source, roster, pilot, runner.engine.anatomy.shape, len(probes))

    size = ROUND if source.stops_early else len(probes)
    for first in range(0, len(probes), size):
        trials = encoder.encode_all(probes[first : first + size])
        tally.add(trials, scorer.score(trials))
        if at_least <= first + size < len(probes) and tally.is_stable():
            break

    # A model that can do no trial is told so, unless the user asked for a detector with no gate.
    for joint in roster.joint if tally.passed or not roster.offers_joint else ():
        scored = encoder.encode_all(probes[: len(tally.records)])
        calibration = source.calibration(encoder) if joint.ablation.needs_means else []
        measure = partial(measure_round, runner, scored, joint.ablation, calibration)
        tally.add_joint(joint.name, *joint.score(measure))

    if with_control and tally.passed and not settings.forced:
        bare = without_evidence(probes[: len(tally.records)])[:CONTROL_TRIALS]
        (replies,) = runner.answers("No needle", encoder.encode_all(bare), rules)
        tally.add_control(bare, replies)
    return tally


@dataclass
class _Open:
    """A trial that is not finished."""

    key: str
    trial: Trial
    lacking: list[Detector]
    # The verdict, once there is one, and the scores that are yet to be stored.
    result: Scored | None
    is_judged: bool = True


@dataclass(frozen=True)
class Scorer:
    runner: Runner
    roster: Roster
    rules: ReplyRules
    # The gold is supplied in place of a reply, and there is no gate.
    forced: bool
    label: str = "Detecting"
    paper_gate: bool = False

    def score(self, trials: Sequence[Trial]) -> list[Scored]:
        """Each trial's verdict and scores. Only what the journal lacks is computed."""
        trials = [trial.forcing for trial in trials] if self.forced else trials
        keys = [self.key(trial) for trial in trials]
        # Of equal trials, one is scored.
        distinct = {key: index for index, key in enumerate(keys)}
        prompts = [trial.tokens for trial in trials]
        packs = pack(prompts, self.runner.room.answering(typical_reply(trials, self.rules)))
        # What a pack shares with the one before it stays in the store.
        store, cuts = self.runner.engine.store(), trunks(prompts, packs)

        def lacks(index: int, _condition: str) -> bool:
            return distinct[keys[index]] == index and bool(self._open(keys[index], trials[index]))

        def work(number: int, members: Sequence[int], _conditions: object) -> Iterator[Any]:
            unfinished = filter(None, (self._open(keys[i], trials[i]) for i in members))
            return self._score_pack(list(unfinished), store, cuts[number])

        self.runner.complete(self.label, trials, packs, [""], lacks, work)
        return [result for key in keys if (result := self.stored.get(key))]

    def _score_pack(
        self, members: list[_Open], store: Store, cuts: Sequence[int]
    ) -> Iterator[tuple[Mapping[str, Any], int]]:
        engine, encoder = self.runner.engine, self.rules.encoder
        slow = [each for each in members if any(detector.causal for detector in each.lacking)]
        unread = [e for e in members if not (e.is_judged and all(d.causal for d in e.lacking))]

        # Prefill.
        requests = [self._request(each, store) for each in unread]
        for batch in engine.read(requests, store=store, cuts=cuts) if unread else ():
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
            found = score_rows(engine, store, encoder, readings, self.roster.lens)
            for each, scores in zip(own, found, strict=True):
                _note(each, scores)
        if unread:
            yield self._records(unread), len(members) - len(slow)

        for each in slow:
            causal = [detector for detector in each.lacking if detector.causal]
            _note(each, dict(score_corrupted(engine, encoder, each.trial, causal)))
            yield self._records([each]), 1

    def _request(self, each: _Open, store: Store) -> Request:
        request = request_for(each.trial, self.rules)
        if store.cuts_back:
            return request
        # Such a store is read only as far as the rows that are fed again.
        cut = unread_from(each.lacking, self.rules.encoder, each.trial)
        return replace(request, prompt=request.prompt[: cut + 1], context=min(request.context, cut))

    def _answer(self, members: list[_Open], store: Store, roots: list[Prefix]) -> None:
        """A detector that is added later reads the stored reply, so some trials have one."""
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

    def _gate(self, each: _Open) -> Said | None:
        """The reply with the steps of its answer; or None, and the result says why."""
        result, probe = each.result, each.trial.probe
        assert result is not None
        if self.forced:
            result.answer_steps = len(result.tokens)
            return Said((), result.tokens, range(len(result.tokens)))
        reply = self.rules.parse(each.trial, result.tokens)
        reason = gate(result.output, probe, paper=self.paper_gate)
        reason = _THINKING if reply.thought == len(result.tokens) else reason
        span = None if reason else locate(reply.text, probe.answers)
        steps = reply.steps(span) if span else []
        result.reason, result.answer_steps = None if steps else reason or _NO_STEP, len(steps)
        return Said(result.tokens[: reply.thought], reply.tokens, steps) if steps else None

    # What the journal holds of a trial.

    @cached_property
    def stored(self) -> TrialStore:
        return TrialStore(self.runner.journal, self.roster.labels)

    def key(self, trial: Trial) -> str:
        marked = trial.needle, trial.phrase, trial.question
        return content_key(reply_key(trial, self.rules), marked, trial.probe.answers, self.forced)

    def _open(self, key: str, trial: Trial) -> _Open | None:
        detectors, known = self.roster.by_trial, self.stored.get(key)
        if known is None:
            return _Open(key, trial, detectors, None, is_judged=False)
        verdict = replace(known, scores={}, declined=set())
        is_gated = not self.forced and known.reason not in (_THINKING, _NO_STEP)
        if is_gated and known.reason != gate(known.output, trial.probe, paper=self.paper_gate):
            # Another gate judged it. It is judged and scored again, on the stored reply.
            return _Open(key, trial, detectors, verdict, is_judged=False)
        lacking = [
            detector
            for detector in detectors
            if not known.tried(detector.name)
            if not (detector.gated and known.reason)
        ]
        return _Open(key, trial, lacking, verdict) if lacking else None

    def _records(self, members: list[_Open]) -> Mapping[str, Any]:
        results = {each.key: each.result for each in members if each.result is not None}
        records = self.stored.records(results)
        for result in results.values():
            result.scores = {}
        return records


def _note(each: _Open, found: Mapping[str, Tensor | None]) -> None:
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
