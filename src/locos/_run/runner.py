"""Jobs, and the runner that deduplicates, batches, shards and stores them.

Under torchrun every rank runs the whole command. Only ``Runner.run`` divides the work among them.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from locos._model.answering import Answer, Request
from locos._model.checks import context_limit
from locos._model.decoding import Sampling
from locos._model.edits import Means
from locos._model.engine import Backoff, Engine, limits_for
from locos._model.loading import eos_ids
from locos._model.prefix_cache import PrefixCache
from locos._model.replica import memoised_means
from locos._names import Ablation
from locos._progress import Progress, silent
from locos._run.journal import Journal, content_key
from locos._text.batching import BatchLimits, make_batches, shared_prefixes, unique_tokens
from locos._text.encoding import Encoder, Trial, private_copy
from locos._text.replies import ReplyRules, StopTest

T = TypeVar("T")

# How long a rank waits for the slowest. If one dies, torchrun ends the others.
_RANK_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's rank and the world size."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only rank 0 writes result files and prints."""
        return self.rank == 0

    def share(self, units: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        """This rank's contiguous slice of ``units``. All slices cost about the same."""
        costs = [cost(unit) for unit in units]
        middles = (end - own / 2 for end, own in zip(accumulate(costs), costs, strict=True))
        each = sum(costs) / self.size
        return [unit for unit, at in zip(units, middles, strict=True) if at // each == self.rank]

    def gather(self, own: bytes) -> list[bytes]:
        """All-gather of bytes. ``all_gather_object`` is avoided because it unpickles."""
        if self.size == 1:
            return [own]
        sizes = [torch.tensor(0) for _ in range(self.size)]
        distributed.all_gather(sizes, torch.tensor(len(own)))
        padded = bytearray(own.ljust(int(torch.stack(sizes).max()) + 1))
        sent = torch.frombuffer(padded, dtype=torch.uint8)
        every = [torch.empty_like(sent) for _ in sizes]
        distributed.all_gather(every, sent)
        return [part[:size].numpy().tobytes() for part, size in zip(every, sizes, strict=True)]

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()


@contextmanager
def joined() -> Iterator[Ranks]:
    """Join torchrun's process group. Without torchrun, this process is the only rank."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Ranks()
        return
    _take_own_gpus(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    # Only small CPU records are exchanged, so gloo is enough on GPUs too.
    distributed.init_process_group("gloo", timeout=_RANK_TIMEOUT)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def _take_own_gpus(local_rank: int, processes: int) -> None:
    """Divide a machine's GPUs among its ranks. A rank with several splits the model over them."""
    count = torch.cuda.device_count()
    if not count:
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else list(map(str, range(count)))
    first, each = local_rank * count // processes, max(count // processes, 1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[first : first + each])


class JobBatch(NamedTuple):
    """The trials of a job that are computed together."""

    runner: "Runner"
    # Their positions in the job, the trials, and their keys.
    indices: Sequence[int]
    trials: list[Trial]
    keys: list[str]
    # The conditions that still need computing, by key.
    conditions: dict[str, Any]
    # The calibrated activations, if one of the job's conditions is a mean ablation.
    means: Means | None
    # A prefix cache that lasts for the whole job, and the lengths at which other batches' prompts
    # branch off from this batch's shared prefix. Only for a job that gives ``prefixes``.
    cache: PrefixCache
    branch_points: Sequence[int]


@dataclass(frozen=True)
class Job:
    """One result for each trial under each condition, stored at ``key(trial, condition)``."""

    # For the progress bar.
    label: str
    trials: Sequence[Trial]
    # A hash of everything that a trial's result depends on, apart from the model and the condition.
    keys: Sequence[str]
    # Yields a batch's results by their journal keys. Each dictionary is stored atomically.
    compute: Callable[[JobBatch], Iterator[Mapping[str, Any]]]
    # The tokens that a typical reply adds to the KV cache.
    reply_tokens: int = 1
    # (key, ablation or KV budget) for each condition.
    conditions: Sequence[tuple[str, Any]] = (("", None),)
    # The prompts to average over, if a condition is a mean ablation.
    calibration: Sequence[Trial] = ()
    # For each trial, the start of its prompt that may stay cached from one batch to the next.
    prefixes: Sequence[tuple[int, ...]] = ()
    # For each trial, where its question starts, if the conditions apply only from there on.
    question_starts: Sequence[int] = ()
    # For each trial, a hash of where its evidence is, if the conditions depend on that.
    evidence_keys: Sequence[str] = ()
    # Whether ``compute`` uses ``Engine.sweep``, which allows larger batches for long replies.
    is_sweep: bool = False
    # Reads a stored result. It counts as complete if it exists, unless ``is_done`` is given.
    load: Callable[[Journal, str], Any] = Journal.get
    is_done: Callable[[str], bool] | None = None

    def key(self, trial: int, condition: str) -> str:
        """A result's key in the journal. All scopes share the intact model's (condition "")."""
        start = f"@{self.question_starts[trial]}" if condition and self.question_starts else ""
        evidence = self.evidence_keys[trial] if condition and self.evidence_keys else ""
        return self.keys[trial] + condition + start + evidence

    def has(self, journal: Journal, key: str) -> bool:
        return self.is_done(key) if self.is_done else bool(self.load(journal, key))

    @property
    def distinct(self) -> list[int]:
        """Of trials with equal keys, only the last is computed."""
        # The condition is a placeholder: with one, a key includes where the question starts.
        return [*{self.key(index, "any"): index for index in range(len(self.keys))}.values()]

    def missing(self, journal: Journal) -> dict[str, set[int]]:
        """By condition key, the trials that are still to be computed, where there are any."""
        distinct = self.distinct
        found = {
            condition: {i for i in distinct if not self.has(journal, self.key(i, condition))}
            for condition in dict(self.conditions)
        }
        return {condition: indices for condition, indices in found.items() if indices}

    def mean_ablation(self, missing: Collection[str]) -> Ablation | None:
        """One of the ``missing`` conditions that needs calibrated means. They all share them."""
        ablations = (c for key, c in self.conditions if key in missing and isinstance(c, Ablation))
        return next((each for each in ablations if each.heads and each.needs_means), None)

    def batches(self, limits: BatchLimits) -> list[list[int]]:
        """Trial indices by batch. Stored results are ignored, so a resumed run batches alike."""
        if any(self.question_starts):
            # The sets of heads fill the decoding batch, so results can be stored by context.
            limits = limits.for_replies(max(len(trial.gold) for trial in self.trials))
        else:
            limits = (limits.for_sweep if self.is_sweep else limits.for_replies)(self.reply_tokens)
        # Duplicates take up batch slots, except in a sweep. Changing this would change rounding.
        indices = self.distinct if self.is_sweep else range(len(self.trials))
        batches = make_batches([self.trials[i].tokens for i in indices], limits)
        return [[indices[at] for at in batch] for batch in batches]


class Answered(NamedTuple):
    output: str
    # None in a reply from a server.
    gold_logprob: float | None
    # None in an older journal.
    ending: str | None = None
    kl: float | None = None


@dataclass(frozen=True)
class Runner:
    engine: Engine
    tokenizer: Any
    limits: BatchLimits
    progress: Progress = silent
    journal: Journal = field(default_factory=Journal)
    ranks: Ranks = field(default_factory=Ranks)

    @classmethod
    def of(cls, engine: Engine, tokenizer: Any, progress: Progress = silent) -> "Runner":
        return cls(engine, private_copy(tokenizer), limits_for(engine), progress)

    def encoder(self, *, thinks: bool = False) -> Encoder:
        return Encoder(self.tokenizer, thinks, context_limit(self.engine.hook.model.config))

    def with_eos(self, rules: ReplyRules) -> ReplyRules:
        """Add the EOS tokens, which are known only once the model is loaded."""
        return replace(rules, eos=eos_ids(self.engine.hook.model, self.tokenizer))

    def run(self, job: Job) -> list[list[Any]]:
        """Compute what the journal lacks. Every rank returns all results: [condition][trial]."""
        journal, conditions = self.journal, dict(job.conditions)
        missing, batches = job.missing(journal), job.batches(self.limits)
        averaged = job.mean_ablation(missing)
        means = self.means(job.calibration, averaged) if averaged else None
        cache = self.engine.prefix_cache()
        branch_points = (
            shared_prefixes(job.prefixes, batches) if job.prefixes else [()] * len(batches)
        )
        computed: dict[str, Any] = {}

        def compute(number: int, wanted: Sequence[str], indices: Sequence[int]) -> None:
            trials, keys = [job.trials[i] for i in indices], [job.keys[i] for i in indices]
            # On a retry after running out of memory, some conditions may be done already.
            left = {
                condition: conditions[condition]
                for condition in wanted
                if not all(job.has(journal, job.key(i, condition)) for i in indices)
            }
            batch = JobBatch(self, indices, trials, keys, left, means, cache, branch_points[number])
            for records in job.compute(batch) if left else ():
                journal.put(records)
                computed.update(records)
                own = (job.key(i, condition) for condition in left for i in indices)
                advance(sum(job.has(journal, key) for key in records.keys() & own))

        shard = self.ranks.share(_units(job, batches, missing), lambda unit: unit.tokens)
        with self.progress(job.label, sum(len(unit.indices) for unit in shard)) as advance:
            for (number, indices), units in groupby(shard, lambda u: (u.batch, u.indices)):
                attempt = partial(compute, number, [unit.condition for unit in units])
                Backoff(self.engine).run(indices, attempt, lambda i: len(job.trials[i].tokens))
        self._exchange(computed)
        trials = range(len(job.keys))
        return [[job.load(journal, job.key(i, c)) for i in trials] for c, _ in job.conditions]

    def means(self, calibration: Sequence[Trial], ablation: Ablation) -> Means:
        """Each head's mean activation at the ablation's hook point, on the calibration prompts."""
        key = means_key(calibration, ablation)
        if stored := self.journal.get_arrays(key):
            return {int(layer): torch.tensor(mean) for layer, mean in stored.items()}
        requests, means = [gold_request(trial) for trial in calibration], dict[int, Tensor]()

        def calibrate(_: object) -> None:
            with self.progress("Calibrating", len(calibration)) as advance:
                means.update(self.engine.calibrate(requests, ablation, advance))

        def compute() -> Means:
            Backoff(self.engine).run([requests], calibrate, len)
            return means

        found = memoised_means(self.engine, key, compute)
        if self.ranks.leads:
            self.journal.put_arrays(key, {str(i): mean.numpy() for i, mean in found.items()})
        return found

    def _exchange(self, computed: Mapping[str, Any]) -> None:
        """Send this rank's new results to the others, and store theirs."""
        if self.ranks.size > 1:
            for rank, sent in enumerate(self.ranks.gather(json.dumps(computed).encode())):
                if rank != self.ranks.rank:
                    self.journal.learn(json.loads(sent))
            self.ranks.wait()
            self.journal.delete_rank_log()


class _Unit(NamedTuple):
    """The unit of sharding: a batch's missing trials under one condition."""

    batch: int
    indices: tuple[int, ...]
    condition: str
    tokens: int


def _units(job: Job, batches: list[list[int]], missing: Mapping[str, set[int]]) -> list[_Unit]:
    """Split the missing work into units, with those that have the same trials next to each other.

    Rounding depends on a batch's contents. So a condition runs on exactly the trials that lack it,
    and a resumed run gives the same numbers wherever it was interrupted.
    """
    units = []
    for number, batch in enumerate(batches):
        by_trials: dict[tuple[int, ...], list[str]] = {}
        for condition, lacking in missing.items():
            if indices := tuple(i for i in batch if i in lacking):
                by_trials.setdefault(indices, []).append(condition)
        for indices, conditions in by_trials.items():
            tokens = unique_tokens([job.trials[i].tokens for i in indices])
            units += [_Unit(number, indices, condition, tokens) for condition in conditions]
    return units


def reply_job(
    label: str,
    trials: Sequence[Trial],
    rules: ReplyRules,
    ablations: Sequence[Ablation] = (Ablation(),),
    calibration: Sequence[Trial] = (),
    sampling: Sampling | None = None,
    follow_ups: Mapping[int, Trial] | None = None,
) -> Job:
    """Each trial's ``Answered`` under each ablation. The ablations must share a mode and scope.

    ``follow_ups`` has, by trial, another on the same context that a later job gives the intact
    model. Where that saves reading the context again, its reply is stored along with the trial's.
    """
    if blinds := ablations[0].blinds:
        trials = [trial.for_blinding if trial.needle else trial for trial in trials]
    follow_ups = {i: t for i, t in (follow_ups or {}).items() if t.context == trials[i].context}

    def compute(batch: JobBatch) -> Iterator[dict[str, Answered]]:
        with_eos, conditions = batch.runner.with_eos(rules), [*batch.conditions]
        requests = [request_for(trial, with_eos, sampling) for trial in batch.trials]
        given = follow_ups if "" in conditions else {}
        more = {at: given[index] for at, index in enumerate(batch.indices) if index in given}
        for at, trial in more.items():
            requests[at] = replace(requests[at], follow_up=request_for(trial, with_eos))
        requests += [gold_request(trial.forcing) for trial in batch.trials if trial.before_gold]
        ablated = [*batch.conditions.values()]
        for at, answers in batch.runner.engine.sweep(requests, ablated, batch.means):
            keys = (job.key(index, conditions[at]) for index in batch.indices)
            records = dict(zip(keys, _answered(batch.trials, answers, with_eos), strict=True))
            for i, trial in more.items() if conditions[at] == "" else ():
                if answer := answers[i].follow_up:
                    (records[reply_key(trial, rules)],) = _answered([trial], [answer], with_eos)
            yield records

    job = Job(
        label,
        trials,
        [reply_key(trial, rules, sampling) for trial in trials],
        compute,
        typical_reply(trials, rules),
        conditions=[*zip(condition_keys(ablations, calibration), ablations, strict=True)],
        calibration=calibration,
        question_starts=[t.context for t in trials] if ablations[0].scope == "question" else (),
        evidence_keys=[content_key(trial.needle) for trial in trials] if blinds else (),
        is_sweep=True,
        load=lambda journal, key: (record := journal.get(key)) and Answered(*record),
    )
    return job


def typical_reply(trials: Sequence[Trial], rules: ReplyRules) -> int:
    """The reply length to budget memory for. Most replies end long before their limit."""
    return max([rules.token_limit // 8, *(len(trial.gold) for trial in trials)])


# Stored runs depend on the next three keys. A new option must not change them at its default.
def reply_key(trial: Trial, rules: ReplyRules, sampling: Sampling | None = None) -> str:
    """A hash of everything that a trial's reply depends on, apart from the model."""
    probe = trial.probe
    stop = {"line": False, "never": True, "answer": (probe.answers, probe.rivals)}[rules.stop]
    generation = rules.max_new_tokens, stop, rules.encoder.thinks
    # top_k, the fourth field, is part of the key only if it is set.
    sampled = sampling and astuple(sampling)[: 4 if sampling.top_k else 3]
    gold = trial.gold if trial.before_gold is None else (trial.before_gold, trial.gold)
    return content_key(trial.tokens, gold, generation, sampled)


def condition_keys(ablations: Sequence[Ablation], calibration: Sequence[Trial]) -> list[str]:
    """The suffix that each ablation adds to a trial's key. The intact model adds none."""
    prompts = content_key([trial.tokens for trial in calibration])
    return [
        content_key(each.heads, each.label, each.needs_means and prompts) if each.heads else ""
        for each in ablations
    ]


def means_key(calibration: Sequence[Trial], ablation: Ablation) -> str:
    hook_point = ablation.mode, ablation.isolate
    return content_key("means", hook_point, [trial.tokens for trial in calibration])


def request_for(trial: Trial, rules: ReplyRules, sampling: Sampling | None = None) -> Request:
    # Each trial gets its own seed, which is the same under every ablation.
    if sampling is not None:
        sampling = replace(sampling, seed=int(reply_key(trial, rules, sampling)[:12], 16))
    stop_test = partial(StopTest, rules, trial)
    return Request(
        trial.tokens, trial.gold, stop_test, trial.context, sampling, evidence=trial.hidden
    )


def gold_request(trial: Trial) -> Request:
    """A request that only scores the gold answer: generation stops at the first token."""
    return Request(
        trial.tokens, trial.gold, lambda: _stop_at_once, trial.context, evidence=trial.hidden
    )


def _stop_at_once(_token: int) -> str:
    return "limit"


def _answered(
    trials: Sequence[Trial], found: Sequence[Answer], rules: ReplyRules
) -> Iterator[Answered]:
    """Pair each trial's reply with the log-probability of its gold answer.

    ``found`` has one answer per trial, followed by an extra one for each trial whose gold answer
    merges with the prompt's last token. For those, the log-probability comes from the extra one.
    """
    extras = iter(found[len(trials) :])
    for trial, answer in zip(trials, found, strict=False):
        gold_logprob = (next(extras) if trial.before_gold else answer).gold_logprob
        yield Answered(rules.text(trial, answer.tokens), gold_logprob, answer.ending, answer.kl)
