"""Which KV heads need the whole context? Accuracy against the cache that is really kept."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean

from locos._detector_names import rankers
from locos._errors import InputError
from locos._experiments.detection import chance_of
from locos._experiments.head_sets import FIRST_SEED
from locos._experiments.job import Job
from locos._experiments.lab import Lab
from locos._experiments.outcomes import Outcome, estimate
from locos._experiments.recommendation import recommend
from locos._heads import Head
from locos._model.cost import windows
from locos._model.decoding.streaming import Streaming
from locos._model.structure.anatomy import Anatomy
from locos._run.records import INTACT, LITERAL, PROBES, Compression, CompressionRow
from locos._run.work import content_key
from locos._selection import kv_scores
from locos._settings import CompressSettings
from locos._stats import best_first
from locos._trials.encoding import Trial

_LENGTH = 2048


def compress(job: Job, settings: CompressSettings, files: Mapping[str, Sequence[Head]]) -> None:
    run, anatomy = job.run, job.lab.engine.anatomy
    shape, limits = anatomy.shape, windows(job.lab.engine)
    rankings = _rankings(job, settings, files)
    total = sum(shape.kv_heads)
    counts = sorted({0, *(round(share * total) for share in settings.budgets)} - {total})
    # Which KV heads keep everything, by ranking and count.
    full = {(INTACT, total): set(_kv_heads(job))} | {
        (name, count): set(ranking[:count])
        for name, ranking in rankings.items()
        for count in counts
        if count <= len(ranking)
    }
    budgets = [
        Streaming(
            tuple(h for h in shape.heads if Head(h.layer, shape.kv_head(h)) not in kept),
            settings.sink,
            settings.recent,
        )
        for kept in full.values()
    ]

    tasks = _tasks(job, settings)
    rows = []
    for task, trials in tasks.items():
        outcomes = _answers(job.lab, f"Compressing, {task}", trials, budgets)
        sizes = [
            fmean(cache_bytes(anatomy, limits, kept, t.context, settings) for t in trials)
            for kept in full.values()
        ]
        for (name, count), size, found in zip(full, sizes, outcomes, strict=True):
            accuracy = estimate([found], "accuracy", run.manifest.seed)
            rows.append(
                CompressionRow(
                    task=task,
                    heads=name,
                    full_kv_heads=count,
                    kv_bytes=round(size),
                    kv_fraction=size / sizes[0],
                    accuracy=accuracy.value,
                    **accuracy.model_dump(exclude={"value"}),
                )
            )
    chances = {task: chance_of(trials) or 0 for task, trials in tasks.items()}
    best, advice = recommend(rows, chances, settings.hold)
    if job.lab.team.leads:
        run.save_compression(rows)
    run.manifest.compression = Compression(
        sink=settings.sink,
        recent=settings.recent,
        context_tokens=round(fmean(trial.context for trial in tasks[PROBES])),
        hold=settings.hold,
        best_heads=best.heads if best else None,
        best_kv_fraction=best.kv_fraction if best else None,
        recommendation=advice + ("" if job.material.holds_out else " Nothing was held out."),
    )
    job.finish()


def cache_bytes(
    anatomy: Anatomy,
    limits: Mapping[int, int | None],
    full: set[Head],
    context: int,
    settings: CompressSettings,
) -> int:
    total = 0
    for layer in anatomy.layers:
        # A sliding layer has already dropped what lies before its window.
        first = max(context - (limits[layer.index] or context), 0)
        dropped = max(context - settings.recent - max(first, settings.sink), 0)
        streaming = sum(Head(layer.index, kv) not in full for kv in range(layer.kv_heads))
        total += layer.kv_bytes * (layer.kv_heads * (context - first) - streaming * dropped)
    return total


def _kv_heads(job: Job) -> list[Head]:
    counts = job.lab.engine.anatomy.shape.kv_heads
    return [Head(layer, kv) for layer, count in enumerate(counts) for kv in range(count)]


def _rankings(
    job: Job, settings: CompressSettings, files: Mapping[str, Sequence[Head]]
) -> dict[str, list[Head]]:
    """KV heads, best first. A KV head ranks where the best of its query heads does."""
    run, shape, every = job.run, job.lab.engine.anatomy.shape, _kv_heads(job)
    rankings = {}
    for name in settings.heads or (*rankers(run.detection.detectors), "random"):
        if name in files:
            rankings[name] = list(
                dict.fromkeys(Head(h.layer, shape.kv_head(h)) for h in files[name])
            )
        elif name == "random":
            rankings[name] = random.Random(FIRST_SEED).sample(every, len(every))
        else:
            order = best_first(kv_scores(run.scores(name), shape, "max").values)
            rankings[name] = [every[index] for index in order]
    return rankings


def _tasks(job: Job, settings: CompressSettings) -> dict[str, list[Trial]]:
    material, encoder = job.material, job.lab.reader.encoder
    if material.rows is not None and settings.length:
        raise InputError("--length applies to generated probes; this run has your own.")
    lengths = [settings.length or min(_LENGTH, encoder.limit or _LENGTH)]
    tasks = {
        task: encoder.encode_all(
            material.probes(
                "evaluation",
                encoder,
                job.designs,
                settings.trials,
                literal=task == LITERAL,
                lengths=lengths,
            )
        )
        for task in ((PROBES, LITERAL) if material.is_builtin else (PROBES,))
    }
    if any(trial.probe.question is None for trial in tasks[PROBES]):
        raise InputError(
            "A context is compressed before its question is seen, so the probes need separate "
            "`context` and `question` fields, not a `prompt`."
        )
    if (
        longest := max(trial.context for trial in tasks[PROBES])
    ) <= settings.sink + settings.recent:
        raise InputError(
            f"Nothing would be saved: contexts have at most {longest} tokens, and every head "
            f"keeps {settings.sink} + {settings.recent}. Use longer contexts, or lower --sink and "
            "--recent."
        )
    return tasks


def _answers(
    lab: Lab, label: str, trials: Sequence[Trial], budgets: Sequence[Streaming]
) -> list[list[Outcome]]:
    conditions = [content_key("streaming", b.heads, b.sink, b.recent) for b in budgets]
    distinct = dict(zip(conditions, budgets, strict=True))
    pending = []
    for _, same in groupby(trials, lambda trial: trial.tokens[: trial.context]):
        group = list(same)
        if lacking := [c for c in distinct if not all(lab.work.get(lab.key(t) + c) for t in group)]:
            pending.append((group, lacking))
    own = lab.team.share(pending, lambda unit: len(unit[0][0].tokens) * len(unit[1]))

    def answer(lacking: Sequence[str], group: Sequence[Trial]) -> None:
        requests = [lab.request(trial) for trial in group]
        results = lab.engine.sweep(requests, [distinct[c] for c in lacking])
        records: dict[str, tuple[str, float]] = {}
        for at, answers in results:
            pairs = zip(group, answers, strict=True)
            records |= {lab.key(t) + lacking[at]: lab.record(t, a) for t, a in pairs}
            advance(len(group))
        # Budgets are decoded together, so they are stored together.
        lab.work.put(records)

    with lab.stage(label, sum(len(group) * len(lacking) for group, lacking in own)) as advance:
        for group, lacking in own:
            lab.backoff.run(group, partial(answer, lacking))
    keys = [lab.key(trial) for trial in trials]
    return [
        [lab.outcome(t, key + c) for t, key in zip(trials, keys, strict=True)] for c in conditions
    ]
