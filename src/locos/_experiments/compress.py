"""Which KV heads need the whole context? Accuracy against the cache that is really kept."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from locos._detectors import rankers
from locos._errors import InputError
from locos._experiments.detected import chance_of, count_cut
from locos._experiments.head_sets import FIRST_SEED
from locos._experiments.recommendation import recommend
from locos._experiments.workspace import Workspace
from locos._heads import Head, Shape
from locos._model.cost import windows
from locos._model.decoding.streaming import Streaming
from locos._model.structure.anatomy import Anatomy
from locos._run.folder import Run
from locos._run.records import INTACT, LITERAL, PROBES, Compression, CompressionRow
from locos._selection import kv_scores
from locos._settings import CompressSettings
from locos._stats import best_first, proportion_interval
from locos._trials.encoding import Encoder, Trial
from locos._trials.grading import is_correct

_LENGTH = 2048


class CompressionStage:
    """All that can be refused without the model's weights is refused when it is made."""

    def __init__(
        self, space: Workspace, settings: CompressSettings, files: Mapping[str, Sequence[Head]]
    ) -> None:
        self._space, self._settings = space, settings
        shape, encoder = (
            space.run.manifest.model.shape,
            space.encoder(thinks=space.run.settings.thinking),
        )
        rules, self.tasks = space.source.rules(encoder), self._tasks(encoder)
        self.rules = replace(rules, max_new_tokens=settings.max_new_tokens or rules.max_new_tokens)
        every = _kv_heads(shape)
        counts = sorted(
            {0, *(round(share * len(every)) for share in settings.budgets)} - {len(every)}
        )
        # Which KV heads keep everything, by ranking and count.
        self._full = {(INTACT, len(every)): set(every)} | {
            (name, count): set(ranking[:count])
            for name, ranking in _rankings(space.run, settings, files).items()
            for count in counts
            if count <= len(ranking)
        }
        self.budgets = [
            Streaming(
                tuple(h for h in shape.heads if Head(h.layer, shape.kv_head(h)) not in kept),
                settings.sink,
                settings.recent,
            )
            for kept in self._full.values()
        ]

    def run(self) -> None:
        space, settings, tasks = self._space, self._settings, self.tasks
        limits = windows(space.runner.engine)
        rows = [row for task in tasks for row in self._measure(task, limits)]
        chances = {task: chance_of([t.probe for t in tasks[task]]) or 0 for task in tasks}
        best, advice = recommend(rows, chances, settings.hold)
        space.tables.set_compression(rows)
        space.run.manifest.compression = Compression(
            sink=settings.sink,
            recent=settings.recent,
            context_tokens=round(fmean(trial.context for trial in tasks[PROBES])),
            hold=settings.hold,
            best_heads=best.heads if best else None,
            best_kv_fraction=best.kv_fraction if best else None,
            recommendation=advice + ("" if space.source.holds_out else " Nothing was held out."),
        )

    def _measure(self, task: str, limits: Mapping[int, int | None]) -> list[CompressionRow]:
        runner, trials = self._space.runner, self.tasks[task]
        probes, anatomy = [trial.probe for trial in trials], runner.engine.anatomy
        replies = runner.answers(f"Compressing, {task}", trials, self.rules, self.budgets)
        sizes = [
            fmean(cache_bytes(anatomy, limits, kept, t.context, self._settings) for t in trials)
            for kept in self._full.values()
        ]
        rows = []
        for (name, count), size, own in zip(self._full, sizes, replies, strict=True):
            right = [
                is_correct(r.output, p.answers, p.rivals) for r, p in zip(own, probes, strict=True)
            ]
            groups, seed = [probe.group for probe in probes], self._space.run.manifest.seed
            accuracy, low, high = map(float, proportion_interval(right, groups, seed))
            rows.append(
                CompressionRow(
                    task=task,
                    heads=name,
                    full_kv_heads=count,
                    kv_bytes=round(size),
                    kv_fraction=size / sizes[0],
                    accuracy=accuracy,
                    ci_low=low,
                    ci_high=high,
                    n=len(trials),
                    cut=count_cut([reply.ending for reply in own]),
                )
            )
        return rows

    def _tasks(self, encoder: Encoder) -> dict[str, list[Trial]]:
        source, settings = self._space.source, self._settings
        if source.rows and settings.length:
            raise InputError("--length applies to generated probes; this run has your own.")
        length = settings.length or min(_LENGTH, encoder.limit or _LENGTH)
        source = source.changed(ablation_lengths=(length,))
        tasks = {
            task: encoder.encode_all(own.probes("evaluation", encoder, settings.trials))
            for task, own in ((PROBES, source), (LITERAL, source.twins()))
            if own is not None
        }
        if any(trial.probe.question is None for trial in tasks[PROBES]):
            raise InputError(
                "A context is compressed before its question is seen, so the probes need separate "
                "`context` and `question` fields, not a `prompt`."
            )
        longest = max(trial.context for trial in tasks[PROBES])
        if longest <= settings.sink + settings.recent:
            raise InputError(
                f"Nothing would be saved: contexts have at most {longest} tokens, and every head "
                f"keeps {settings.sink} + {settings.recent}. Use longer contexts, or lower --sink "
                "and --recent."
            )
        return tasks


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


def _kv_heads(shape: Shape) -> list[Head]:
    return Shape(shape.kv_heads, shape.kv_heads).heads


def _rankings(
    run: Run, settings: CompressSettings, files: Mapping[str, Sequence[Head]]
) -> dict[str, list[Head]]:
    """KV heads, best first. A KV head ranks where the best of its query heads does."""
    shape, detectors = run.manifest.model.shape, run.detection.detectors
    every, rankings = _kv_heads(shape), {}
    for name in settings.heads or (*rankers(detectors), "random"):
        if name in files:
            rankings[name] = [*dict.fromkeys(Head(h.layer, shape.kv_head(h)) for h in files[name])]
        elif name == "random":
            rankings[name] = random.Random(FIRST_SEED).sample(every, len(every))
        elif name in detectors:
            order = best_first(kv_scores(run.scores(name), shape, "max").values)
            rankings[name] = [every[index] for index in order]
        else:
            known = ", ".join([*detectors, "random"])
            raise InputError(f"--heads {name} is neither a file nor one of: {known}.")
    return rankings
