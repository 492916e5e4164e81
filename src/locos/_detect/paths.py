"""Paths between heads: what blinding one head does to the heads of later layers.

``watch`` measures every head's attention on the needle and its LOCOS score, with some heads
ablated from the question on. Paths, and the mediation test of joint heads, are differences of that.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from locos._detect.job import python_request
from locos._detect.ranking import run_pilot
from locos._detect.scoring import GradedReply, PrefilledTrial, gate, score_rows
from locos._detect.trace import promoted_tokens
from locos._detectors import DETECTORS
from locos._errors import InputError, LocosError
from locos._heads import Head, HeadLike, query_heads
from locos._model.answering import Batch
from locos._model.edits import edit_of
from locos._model.observing import Capture, Rows
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._names import KEEP_ONLY, Ablation
from locos._options import BUILTIN, DetectSettings, takes_options
from locos._run.journal import Scored, TrialStore, content_key
from locos._run.records import Estimate, Example, PathRow, Sender
from locos._run.runner import Job, JobBatch, Runner, condition_keys, reply_key, request_for
from locos._run.workspace import in_memory
from locos._stats import mean_interval
from locos._text.encoding import Trial
from locos._text.replies import ReplyRules

PATH_TRIALS = 64
_EXAMPLES, _EXAMPLE_ROWS, _PROMOTED = 3, 64, 5
# An effect below this share of the model's largest LOCOS score gives a head no role.
_NEGLIGIBLE = 0.01
# srh is the attention on the needle, summed over the answer's steps.
_WATCHED = DETECTORS["srh"], DETECTORS["locos"]


class Watched(NamedTuple):
    """The trials that passed the gate, and what was measured on them."""

    trials: list[Trial]
    replies: list[GradedReply]
    # [trials, the intact model and then each ablation, heads], as a mean over the answer's steps.
    attention: np.ndarray
    score: np.ndarray


def watch(
    runner: Runner,
    trials: Sequence[Trial],
    rules: ReplyRules,
    ablations: Sequence[Ablation],
    calibration: Sequence[Trial] = (),
    *,
    forced: bool,
    throughout: Ablation = Ablation(),  # noqa: B008 (it is frozen)
) -> Watched | None:
    """Every ablation is measured along the reply without it. None if no reply is right.

    ``throughout`` applies to every token, and so also to the reply.
    """
    engine, rules, ablations = runner.engine, runner.with_eos(rules), [Ablation(), *ablations]
    trials = [(trial.forcing if forced else trial).for_blinding for trial in trials]
    common = forced, condition_keys([throughout, *ablations], calibration)
    keys = [
        content_key("paths", reply_key(t, rules), t.needle, t.context, t.probe.answers, common)
        for t in trials
    ]
    stored = TrialStore(runner.journal, {"watched": "watched"})

    def compute(batch: JobBatch) -> Iterator[Mapping[str, Any]]:
        with engine.ablating(throughout, batch.means):
            yield from measure(batch)

    def measure(batch: JobBatch) -> Iterator[Mapping[str, Any]]:
        cache = batch.cache
        edits = [edit_of(each, engine.structure.shape, batch.means) for each in ablations]
        at_once = engine.limits.prompts if cache.can_truncate else 1
        texts = [trial.tokens[: trial.context] for trial in batch.trials]
        for contexts in cache.read(texts, [*map(len, texts)]):
            own = [batch.trials[i] for i in contexts]
            results = _replies(cache, own, [*contexts.values()], rules, forced=forced)
            replies = [gate(rules, t, r, forced=forced) for t, r in zip(own, results, strict=True)]
            pairs = [*product([at for at, reply in enumerate(replies) if reply], edits)]
            found, starts = list[list[np.ndarray]](), [*contexts.values()]
            for part in (pairs[at : at + at_once] for at in range(0, len(pairs), at_once)):
                edited = [starts[at].edited(edit(own[at].hidden)) for at, edit in part]
                prompts = _prompts(cache, [own[at] for at, _ in part], edited)
                prefilled = [
                    PrefilledTrial(own[at], replies[at], _WATCHED, prompt, prompt)
                    for (at, _), prompt in zip(part, prompts, strict=True)
                ]
                for scores in score_rows(engine, cache, rules.encoder, prefilled, None):
                    found.append([np.asarray(each) for each in scores.values()])
                cache.rewind()
            for number, result in enumerate(each for each in results if not each.reason):
                result.scores["watched"] = np.array(found[number * len(edits) :][: len(edits)])
            yield stored.records({batch.keys[i]: r for i, r in zip(contexts, results, strict=True)})

    def load(_journal: object, key: str) -> Scored | None:
        result = stored.get(key)
        return result if result and (result.reason or result.scores) else None

    # The one condition is there for the means that it may need.
    averaged = throughout if throughout.heads else ablations[-1]
    job = Job("Paths", trials, keys, compute, conditions=[("", averaged)], load=load)
    (results,) = runner.run(replace(job, calibration=calibration))
    graded = (
        (t, r, gate(rules, t, r, forced=forced)) for t, r in zip(trials, results, strict=True)
    )
    if not (passed := [(t, reply, r.scores["watched"]) for t, r, reply in graded if reply]):
        return None
    kept, replies, values = zip(*passed, strict=True)
    attention, score = np.moveaxis(np.array(values, dtype=float), 2, 0)
    steps = np.array([len(reply.steps) for reply in replies])
    return Watched([*kept], [*replies], attention / steps[:, None, None], score)


def _prompts(cache: PrefixCache, trials: Sequence[Trial], starts: Sequence[Prefix]) -> list[Prefix]:
    return cache.advance_all(starts, [trial.tokens[trial.context : -1] for trial in trials])


def _replies(
    cache: PrefixCache,
    trials: Sequence[Trial],
    contexts: Sequence[Prefix],
    rules: ReplyRules,
    *,
    forced: bool,
) -> list[Scored]:
    if forced:
        return [Scored(trial.probe.answers[0], None, tokens=[*trial.gold]) for trial in trials]
    requests = [replace(request_for(trial, rules), gold=()) for trial in trials]
    batch = Batch(cache, [*range(len(trials))], requests, _prompts(cache, trials, contexts))
    pairs = zip(trials, batch.answer(), strict=True)
    return [Scored(rules.text(t, answer.tokens), None, tokens=answer.tokens) for t, answer in pairs]


@dataclass(frozen=True, eq=False, repr=False)
class Paths:
    """What blinding each of some heads, the senders, does to every head of a later layer."""

    _senders: list[Sender]
    _rows: list[PathRow]

    @property
    def senders(self) -> list[dict[str, Any]]:
        """Each one's role and effects, with examples of what it reads and promotes."""
        return [sender.model_dump(exclude={"heads"}) for sender in self._senders]

    def to_table(self) -> list[dict[str, Any]]:
        """A row for each sender and receiver, with a sender's largest change of score first."""
        return [row.model_dump(exclude={"heads"}) for row in self._rows]

    def plot(self) -> Any:
        """The circuit, as a matplotlib figure."""
        from locos._report.figures import circuit_figure

        return circuit_figure(self._senders, self._rows)

    def __repr__(self) -> str:
        lines = [f"The LOCOS score that blinding a head takes, {self._senders[0].direct.n} trials"]
        lines += (
            f"  {each.head:<7} {each.role:<8} from itself {each.direct.value:6.3f}, "
            f"from later heads {each.indirect.value:6.3f}"
            for each in self._senders
        )
        return "\n".join(lines)


def measure_paths(
    runner: Runner,
    trials: Sequence[Trial],
    rules: ReplyRules,
    senders: Sequence[Head],
    settings: DetectSettings,
    ranking: str = "heads",
) -> Paths | None:
    """None if the intact model answers no trial correctly."""
    heads = runner.engine.structure.shape.heads
    blindings = [Ablation((head,), KEEP_ONLY) for head in senders]
    if not (watched := watch(runner, trials, rules, blindings, forced=settings.forced)):
        return None
    groups = [trial.probe.group for trial in watched.trials]
    interval = partial(mean_interval, groups=groups, seed=settings.seed)
    least = _NEGLIGIBLE * watched.score[:, 0].mean(0).max()
    found, rows = dict[Head, Sender](), list[PathRow]()
    for number, head in enumerate(senders, 1):
        own, later = heads.index(head), [i for i, h in enumerate(heads) if h.layer > head.layer]
        attention, score = (x[:, number] - x[:, 0] for x in (watched.attention, watched.score))
        direct, indirect = (
            Estimate.of(interval(-lost), len(groups))
            for lost in (score[:, own], score[:, later].sum(1))
        )
        effects: dict[Any, Estimate] = {"writer": direct, "feeder": indirect}
        clear = {role: e.value for role, e in effects.items() if e.ci_low > 0 and e.value > least}
        found[head] = Sender(
            heads=ranking,
            head=str(head),
            role=max(clear, key=clear.__getitem__, default="unclear"),
            attention=watched.attention[:, 0, own].mean(),
            direct=direct,
            indirect=indirect,
            examples=[],
        )
        columns = np.array([*interval(attention[:, later]), *interval(score[:, later])]).T
        for at in np.argsort(-np.abs(columns[:, 3]), kind="stable"):
            cells = ranking, str(head), str(heads[later[at]]), *columns[at], len(groups)
            rows.append(PathRow.model_validate(dict(zip(PathRow.model_fields, cells, strict=True))))
    _add_examples(runner, rules, watched, found)
    return Paths([*found.values()], rows)


def _add_examples(
    runner: Runner, rules: ReplyRules, watched: Watched, senders: Mapping[Head, Sender]
) -> None:
    trials, replies = watched.trials[:_EXAMPLES], watched.replies[:_EXAMPLES]
    roles = [(head, sender.role) for head, sender in senders.items()]
    keys = [
        content_key("examples", t.tokens, t.needle, t.context, [*map(list, reply)], roles)
        for t, reply in zip(trials, replies, strict=True)
    ]

    def compute(batch: JobBatch) -> Iterator[Mapping[str, Any]]:
        texts = [trial.tokens[: trial.context] for trial in batch.trials]
        for contexts in batch.cache.read(texts, [*map(len, texts)]):
            for at, context in contexts.items():
                own = batch.trials[at], replies[batch.indices[at]]
                examples = _examples(runner, rules, batch.cache, context, *own, dict(roles))
                yield {batch.keys[at]: [examples[head].model_dump() for head in senders]}

    for examples in runner.run(Job("Examples", trials, keys, compute))[0]:
        for sender, example in zip(senders.values(), examples, strict=True):
            sender.examples.append(Example(**example))


def _examples(
    runner: Runner,
    rules: ReplyRules,
    cache: PrefixCache,
    context: Prefix,
    trial: Trial,
    reply: GradedReply,
    roles: Mapping[Head, str],
) -> dict[Head, Example]:
    engine, piece, needle = runner.engine, rules.encoder.piece, [*trial.needle]
    text = (*trial.tokens, *reply.thinking, *reply.tokens[: reply.steps[0]])
    first = max(trial.context, len(text) - _EXAMPLE_ROWS)
    pieces = [
        " … " * (at > last + 1) + piece(text[at]) for last, at in pairwise(needle[:1] + needle)
    ]
    outputs, found = dict[int, Tensor](), dict[Head, Example]()

    def read(rows: Rows) -> None:
        alpha = torch.zeros_like(rows.alpha)
        alpha[..., needle] = rows.alpha[..., needle]
        # Some models gate a head's output before they project it.
        gates = (outputs[rows.layer.index][0, first - len(text) :] / rows.output()).nan_to_num(
            1, 1, 1
        )
        written = gates * replace(rows, alpha=alpha).output()
        for head in (each for each in roles if each.layer == rows.layer.index):
            # A feeder may work at any token of the question.
            own = alpha[head.head][:, needle].cpu()
            row = -1 if roles[head] == "writer" else int(own.sum(1).argmax()) - len(own)
            output = written[row, head.head]
            promoted = promoted_tokens(engine.structure, rules.encoder, head, output, normed=True)
            found[head] = Example(
                question=trial.probe.question or "",
                answer=trial.probe.answers[0],
                query=piece(text[row]),
                reads=[*zip(pieces, own[row].tolist(), strict=True)],
                promotes=promoted[:_PROMOTED],
            )

    capture = Capture(cache.branch(context, text[:first]), text[first:], (), read)
    with ExitStack() as hooks:
        for layer in engine.structure.layers:
            hooks.enter_context(layer.output.visiting(partial(outputs.__setitem__, layer.index)))
        engine.observe(cache, [capture])
    return found


@takes_options(
    DetectSettings.options(
        without="detectors,lens,needles,depths,names,ablation_lengths,ablation_needles"
    )
)
def paths(
    model: Any,
    tokenizer: Any,
    heads: Iterable[HeadLike],
    probes: str | os.PathLike[str] | Iterable[Mapping[str, Any]] = BUILTIN,
    *,
    progress: bool = True,
    **options: Any,
) -> Paths:
    """Blind each head alone to the needle, from the question on, and watch every later head.

    The probes are as in ``detect``. Those that it would hold out are used, if there are any: by
    default 64 of the built-in ones. Only trials that pass ``detect``'s gate count.
    """
    if not (senders := [*dict.fromkeys(query_heads(heads))]):
        raise InputError("Paths need at least one head.")
    _, source = python_request(None, probes, options)
    settings = source.settings
    if settings.also:
        raise InputError("Paths are measured on one set of probes at a time.")
    with in_memory(model, tokenizer, progress) as space:
        runner, encoder = space.load_runner(), space.encoder(thinks=settings.thinking)
        for head in senders:
            runner.engine.structure.shape.require(head)
        source = source.fitted(encoder)
        source = source.after(run_pilot(runner, source, encoder))
        count = settings.trials or (None if source.rows else PATH_TRIALS)
        trials = encoder.encode_all(source.probes("evaluation", encoder, count))
        found = measure_paths(runner, trials, source.rules(encoder), senders, settings)
    if found is None:
        raise LocosError(
            f"The model answers none of the {len(trials)} trials correctly. Try easier probes, or "
            "forced=True, which supplies the answer."
        )
    return found
