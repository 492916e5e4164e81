"""A run as plain text and as JSON. No colour and no boxes, so that it reads the same in a pipe."""

import math
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from locos._names import INTACT, PARAMETRIC, RANDOM_CONTROLS, TEXT, parse_ranking, parse_task
from locos._report import findings, tables
from locos._report.formatting import (
    Table,
    control_cut,
    count,
    estimate,
    interval,
    mode_name,
    number,
    printable,
)
from locos._report.results import ModeResults, Subject, by_mode, load
from locos._report.tables import ablation_table, with_cut
from locos._run.folder import Run
from locos._run.records import CUT
from locos._scores import Scores
from locos._selection import layer_grid
from locos._stats import peak

TOP = 10
_NOTE_WIDTH = 78
_MAP_ROWS, _MAP_COLUMNS = 16, 80
# A cell takes the first mark whose share of the largest score it reaches.
_MARKS = ((0.6, "#"), (0.3, "*"), (0.1, "+"), (-0.1, "."), (-math.inf, "-"))


def summary(run: Run) -> str:
    """Everything, ending with the ablation table and its finding."""
    return _blocks(detection_summary(run), compression_summary(run), ablation_summary(run))


def detection_summary(run: Run) -> str:
    (subject,) = load([run])
    detection, model = run.detection, run.manifest.model
    if run.is_only_compressed:
        return _prose(f"{model.name}: {model.shape}")
    pilot = findings.pilot_choice(run.manifest.pilot)
    title = _prose(f"{model.name}: {model.shape}", _trust(subject), *filter(None, [pilot]))
    warned = _warnings(detection.warnings)
    if detection.main_detector is None:
        return _blocks(title, findings.why_unranked(detection), warned)
    scores = subject.scores[detection.main_detector]
    heads = map(_text, _top_heads(subject, scores))
    appendix = map(_text, tables.appendix(subject))
    return _blocks(title, *heads, _heat_map(scores, model.shape.layers), *appendix, warned)


def ablation_summary(
    run: Run, measured: Collection[tuple[str, str, int, str]] | None = None
) -> str:
    """The whole ablation, or only the ``measured`` (task, heads, k, mode). Empty without any."""
    parts = _whole_ablation(run) if measured is None else _just_measured(run, set(measured))
    return _blocks(_warnings(run.manifest.ablation_warnings), *parts)


def compression_summary(run: Run) -> str:
    """Empty where the run has no compression results."""
    return tables_text(load([run])[0].compression)


def tables_text(shown: Sequence[Table]) -> str:
    return _blocks(*map(_text, shown))


def comparison_summary(runs: Sequence[Run]) -> str:
    """Empty unless two of the runs have one shape and a detector in common."""
    return _blocks(*map(_text, tables.between_runs(load(runs))))


def as_json(run: Run) -> dict[str, Any]:
    """The summary as strict JSON data: a number that is not finite becomes None."""
    (subject,) = load([run])
    setup = run.manifest.compression
    budgets = {
        "rows": [row.model_dump() for row in run.compression()],
        "divergence": [row.model_dump() for row in run.divergence()],
    }
    return _finite(
        {
            "run": str(run.path),
            "model": run.manifest.model.model_dump(mode="json"),
            "pilot": [result.model_dump() for result in run.manifest.pilot],
            "detection": run.detection.model_dump(),
            "top_heads": {name: scores.to_table()[:TOP] for name, scores in subject.scores.items()},
            "ablation": [row.model_dump() for row in run.ablation()],
            "findings": [
                {"mode": each.mode, "task": task, **asdict(findings.finding(each, task))}
                for each in subject.modes
                for task in each.main_tasks
            ],
            "statistics": tables.by_key(tables.of_run(subject)),
            "compression": setup.model_dump() | budgets if setup else None,
            "warnings": subject.warnings,
        }
    )


def comparison_json(runs: Sequence[Run]) -> dict[str, Any]:
    return _finite(tables.by_key(tables.between_runs(load(runs))))


def _trust(subject: Subject) -> str:
    detection = subject.run.detection
    if detection.forced:
        parts = [f"{count(detection.passed, 'trial')} scored on forced answers, with no gate"]
    else:
        parts = [f"{detection.passed:,} of {count(detection.trials, 'trial')} passed"]
    if detection.accuracy:
        parts.append(f"accuracy {estimate(detection.accuracy)}")
    if detection.cut is not None:
        early = findings.cut_early(subject.trials) if detection.cut else ""
        parts.append(f"{detection.cut:,} cut short by a limit on tokens{early}")
    if detection.chance is not None:
        parts.append(f"chance {number(detection.chance)}")
    if detection.no_needle:
        blind = estimate(detection.no_needle) + control_cut(detection)
        parts.append(f"without the needle {blind}")
    if (stable := detection.stability.get(detection.main_detector or "")) is not None:
        parts.append(f"split halves share {stable:.0%} of the top {detection.stability_k}")
    return "; ".join(parts) + "."


def _top_heads(subject: Subject, main: Scores) -> list[Table]:
    best = [
        [f"{layer}-{head}", number(score, "score"), interval(low, high, "score")]
        for layer, head, score, low, high in (row.values() for row in main.to_table()[:TOP])
    ]
    others = [
        [detector, " ".join(subject.best(detector, TOP)) or "none: the best score is 0"]
        for detector in subject.scores
        if detector != main.detector
    ]
    title = f"Top heads by {main.detector} (layer-head, from 0)"
    return [
        Table(title, ["head", "score", "95% interval"], best),
        Table("", ["detector", "top heads"], others, names=2),
    ]


def _heat_map(scores: Scores, layers: int) -> str:
    grid = layer_grid(scores, scores.values, layers, np.nan).T / peak(scores.values)
    heads = len(grid)
    tall, wide = math.ceil(heads / _MAP_ROWS), math.ceil(layers / _MAP_COLUMNS)
    pad = " " if 2 * layers <= _MAP_COLUMNS else ""
    starts = range(0, layers, wide)
    ticks = "".join(f"{layer:<{5 * (1 + len(pad))}}" for layer in starts[::5])
    lines = [f"Heat map of {scores.detector} (layers across, heads down)", f"      {ticks}"]
    for head in range(0, heads, tall):
        marks = (_mark(grid[head : head + tall, layer : layer + wide]) for layer in starts)
        lines.append(f"  {head:>3} {pad.join(marks)}")
    lines.append("  Share of the largest |score|: # 60%  * 30%  + 10%  . near 0  - below -10%")
    if tall * wide > 1:
        lines.append(
            f"  A cell is the strongest of {count(tall, 'head')} x {count(wide, 'layer')}."
        )
    return _lines(*lines)


def _mark(block: np.ndarray) -> str:
    present = block[np.isfinite(block)]
    if not present.size:
        return " "
    strongest = present[np.abs(present).argmax()]
    return next(mark for share, mark in _MARKS if strongest >= share)


def _whole_ablation(run: Run) -> Iterator[str]:
    for results in load([run])[0].modes:
        yield _other_tasks(results)
        for task in results.main_tasks:
            yield _text(ablation_table(results, task, without="contribution"))
            yield from map(_text, tables.of_task(results, task)[:1])
        yield from map(_text, tables.beside_published(run.manifest, results))
        yield from (_finding(results, task) for task in results.main_tasks)


def _just_measured(run: Run, measured: set[tuple[str, str, int, str]]) -> Iterator[str]:
    every, outputs = run.ablation(), run.ablation_outputs()

    def modes(*also: str) -> list[ModeResults]:
        rows = [r for r in every if r.heads in also or (r.task, r.heads, r.k, r.mode) in measured]
        return by_mode(rows, outputs, run.manifest.seed)

    # A finding still weighs the random controls that an earlier command measured.
    controls = {row.heads for row in every if parse_ranking(row.heads).control in RANDOM_CONTROLS}
    controlled = {results.mode: results for results in modes(INTACT, *controls)}
    for results in modes(INTACT):
        for task in (task for task in results.tasks if any(task == each[0] for each in measured)):
            yield _text(ablation_table(results, task, without="contribution"))
            if results.intact(task) and any(
                not parse_ranking(name).control for name in results.rankings(task)
            ):
                yield _finding(controlled[results.mode], task)


def _finding(results: ModeResults, task: str) -> str:
    found = findings.finding(results, task)
    return _prose(*filter(None, [found.sentence, found.basis]))


def _other_tasks(results: ModeResults) -> str:
    """The leading ranking and a random control, at the largest k of each task."""
    rows, notes = [], []
    for task in results.tasks:
        if task in results.main_tasks or not results.rankings(task):
            continue
        metric = "loss" if task == TEXT else "accuracy"
        heads, chance = results.rankings(task)[0], results.chance(task)
        k = results.ks(task, heads)[-1]
        control = None if parse_ranking(heads).control else results.get(task, "random", k, metric)
        found = (results.intact(task, metric), results.get(task, heads, k, metric), control)
        about = [f"{task} (loss)" if task == TEXT else task, heads, str(k)]
        about.append("" if chance is None else number(chance))
        rows.append(about + [cell for row in found for cell in with_cut(results, row)])
        if cause := findings.obstacle(results, task):
            notes.append(f"No conclusion: {cause}.")
        if parse_task(task).base == PARAMETRIC and (
            verdict := findings.dissociation_finding(results, task)
        ):
            notes.append(verdict.sentence)
    header = ["task", "heads", "k", "chance", "intact", CUT, "ablated", CUT, "random", CUT]
    title = f"Accuracy on other tasks ({mode_name(results.mode)})"
    table = _text(Table(title, header, rows, names=2))
    return "\n".join([table, *map(_prose, dict.fromkeys(notes))])


def _text(table: Table | None) -> str:
    if not table:
        return ""
    columns = []
    for index, column in enumerate(table.columns):
        cells, pad = list(map(printable, column)), str.ljust if index < table.names else str.rjust
        columns.append([f"  {pad(cell, max(map(len, cells)))}" for cell in cells])
    notes = (f"  {line}" for note in table.notes for line in textwrap.wrap(note, _NOTE_WIDTH))
    body = _lines(*map("".join, zip(*columns, strict=True)), *notes)
    return f"{_prose(table.title)}\n{body}" if table.title else body


def _warnings(messages: list[str]) -> str:
    return _prose(*(f"Warning: {' '.join(message.split())}" for message in messages))


def _prose(*sentences: str) -> str:
    """Broken between words on a terminal, and a line each in a pipe."""
    if not sys.stdout.isatty():
        return _lines(*sentences)
    width = max(40, shutil.get_terminal_size().columns)
    wrapper = textwrap.TextWrapper(width, break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(sentence)) for sentence in sentences)


def _lines(*lines: str) -> str:
    return "\n".join(printable(line).rstrip() for line in lines)


def _blocks(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block)


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
