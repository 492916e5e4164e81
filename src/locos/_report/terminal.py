"""A run as plain text and as JSON. No colour and no boxes, so that it reads the same in a pipe."""

import math
import shutil
import sys
import textwrap
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np

from locos._report import analyses, findings
from locos._report.ablation import Sweep, sweeps
from locos._report.comparisons import curve_summaries
from locos._report.grids import head_grid, peak
from locos._report.published import beside_published
from locos._report.subjects import Subject, load
from locos._report.tables import Analysis, Table, ablation_table, compression_table
from locos._report.words import count, estimate, heads_name, mode_name, number, printable, task_name
from locos._run.folder import Run
from locos._run.records import CONTROLS, INTACT, PARAMETRIC, TEXT, Detection, Manifest
from locos._scores import Scores

TOP = 10
_NOTE_WIDTH = 80
_MAP_ROWS, _MAP_COLUMNS = 16, 80
# A cell takes the first mark whose share of the largest score it reaches.
_MARKS = ((0.6, "#"), (0.3, "*"), (0.1, "+"), (-0.1, "."), (-math.inf, "-"))


def summary(run: Run) -> str:
    """Everything, ending with the ablation table and its finding."""
    return _blocks(detection_summary(run), compression_summary(run), ablation_summary(run))


def detection_summary(run: Run) -> str:
    detection, model = run.detection, run.manifest.model
    title = _prose(f"{model.name}: {model.shape}", _trust(detection))
    warned = _warnings(detection.warnings)
    detector = detection.main_detector
    if detector is None:
        return _blocks(title, findings.why_unranked(detection), warned)
    (subject,) = load([run])
    scores = subject.scores[detector]
    heads = _top_heads(scores), _other_detectors(subject), _heat_map(run, scores)
    return _blocks(title, *heads, *map(_analysis, analyses.of_detectors(subject)), warned)


def ablation_summary(
    run: Run, measured: Collection[tuple[str, str, int, str]] | None = None
) -> str:
    """The whole ablation, or only the ``measured`` (task, heads, k, mode). Empty without any."""
    if measured is not None:
        rows = [
            r
            for r in run.ablation()
            if r.heads == INTACT or (r.task, r.heads, r.k, r.mode) in measured
        ]
        tables = (
            _titled(
                f"Ablation on {task_name(t)} ({mode_name(s.mode)})",
                ablation_table(s, t, s.metrics(t)),
            )
            for s in sweeps(rows)
            for t in s.tasks
        )
        return _blocks(_warnings(run.manifest.ablation_warnings), *tables)
    (subject,) = load([run])
    parts = (_blocks(_other_tasks(s), _main_task(run.manifest, s)) for s in subject.sweeps)
    return _blocks(_warnings(run.manifest.ablation_warnings), *parts)


def compression_summary(run: Run) -> str:
    """Empty where the run has no compression results."""
    rows, setup = run.compression(), run.manifest.compression
    if not rows or setup is None:
        return ""
    title = (
        f"KV cache at {setup.context_tokens:,} tokens; other heads keep {setup.sink} sink and "
        f"{setup.recent} recent tokens (accuracy, 95% intervals)"
    )
    return "\n".join([_titled(title, compression_table(rows)), _prose(setup.recommendation)])


def as_json(run: Run) -> dict[str, Any]:
    """The summary as strict JSON data: a number that is not finite becomes None."""
    (subject,) = load([run])
    manifest, rows = run.manifest, run.ablation()
    setup = manifest.compression
    budgets = [row.model_dump() for row in run.compression()]
    return _finite(
        {
            "run": str(run.path),
            "model": manifest.model.model_dump(mode="json"),
            "detection": run.detection.model_dump(),
            "top_heads": {name: scores.to_table()[:TOP] for name, scores in subject.scores.items()},
            "ablation": [row.model_dump() for row in rows],
            "findings": [
                {"mode": sweep.mode, "task": sweep.main_task, **asdict(findings.finding(sweep))}
                for sweep in subject.sweeps
            ],
            "statistics": analyses.rows_by_name(subject),
            "compression": {**setup.model_dump(), "rows": budgets} if setup else None,
            "warnings": findings.warnings(run),
        }
    )


def _trust(detection: Detection) -> str:
    if detection.forced:
        parts = [f"{count(detection.passed, 'trial')} scored on forced answers, with no gate"]
    else:
        parts = [f"{detection.passed:,} of {count(detection.trials, 'trial')} passed"]
    if detection.accuracy:
        parts.append(f"accuracy {estimate(detection.accuracy)}")
    if detection.chance is not None:
        parts.append(f"chance {number(detection.chance)}")
    if detection.no_needle:
        parts.append(f"without the needle {estimate(detection.no_needle)}")
    if (stable := detection.stability.get(detection.main_detector or "")) is not None:
        parts.append(f"split halves share {stable:.0%} of the top {detection.stability_k}")
    return "; ".join(parts) + "."


def _top_heads(scores: Scores) -> str:
    rows = [
        [
            f"{r['layer']}-{r['head']}",
            f"{r['score']:#.3g}",
            f"[{r['ci_low']:#.3g}, {r['ci_high']:#.3g}]",
        ]
        for r in scores.to_table()[:TOP]
    ]
    table = Table(["head", "score", "95% interval"], rows)
    return _lines(f"Top heads by {scores.detector} (layer-head, from 0)", *_layout(table))


def _other_detectors(subject: Subject) -> str:
    main = subject.run.detection.main_detector
    rows = [
        [name, " ".join(f"{r['layer']}-{r['head']}" for r in scores.to_table()[:TOP])]
        for name, scores in subject.scores.items()
        if name != main
    ]
    return _lines(*_layout(Table(["detector", "top heads"], rows, names=2))) if rows else ""


def _heat_map(run: Run, scores: Scores) -> str:
    grid = head_grid(scores.values, run.manifest.model.shape).T / peak(scores.values)
    heads, layers = grid.shape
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


def _main_task(manifest: Manifest, sweep: Sweep) -> str:
    task = sweep.main_task
    metrics = [metric for metric in sweep.metrics(task) if metric != "contribution"]
    intact = sweep.intact(task)
    setting = [mode_name(sweep.mode)] if sweep.rankings(task) else []
    setting += [count(intact.n, "trial")] if intact else []
    title = f"Ablation on {task_name(task)} ({'; '.join([*setting, '95% intervals'])})"
    table = _titled(title, ablation_table(sweep, task, metrics))
    statistics = filter(None, [curve_summaries(sweep, task), beside_published(manifest, sweep)])
    return _blocks(table, *map(_analysis, statistics), _prose(findings.finding(sweep).sentence))


def _analysis(found: Analysis) -> str:
    note = textwrap.wrap(found.note, _NOTE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return _lines(found.title, *_layout(found.table), *note)


def _other_tasks(sweep: Sweep) -> str:
    """The leading ranking and a random control, at the largest k of each task."""
    rows, notes = [], []
    for task in sweep.tasks:
        rankings = sweep.rankings(task)
        if task == sweep.main_task or not rankings:
            continue
        metric = "loss" if task == TEXT else "accuracy"
        heads, chance = rankings[0], sweep.chance(task)
        k = sweep.ks(task, heads)[-1]
        control = None if heads in CONTROLS else sweep.get(task, "random", k, metric)
        results = (sweep.intact(task, metric), sweep.get(task, heads, k, metric), control)
        rows.append(
            [
                f"{task} (loss)" if task == TEXT else task,
                heads_name(heads),
                str(k),
                "" if chance is None else number(chance),
                *(estimate(row, metric) for row in results),
            ]
        )
        if cause := findings.obstacle(sweep, task):
            notes.append(f"No conclusion: {cause}.")
        if task == PARAMETRIC and (found := findings.dissociation_finding(sweep)):
            notes.append(found.sentence)
    if not rows:
        return ""
    table = Table(["task", "heads", "k", "chance", "intact", "ablated", "random"], rows, names=2)
    title = f"Accuracy on other tasks ({mode_name(sweep.mode)})"
    return "\n".join([_titled(title, table), *map(_prose, dict.fromkeys(notes))])


def _layout(table: Table) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "".join(
            "  " + (cell.ljust(width) if i < table.names else cell.rjust(width))
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def _warnings(messages: list[str]) -> str:
    return _prose(*(f"Warning: {' '.join(message.split())}" for message in messages))


def _titled(title: str, table: Table) -> str:
    return f"{_prose(title)}\n{_lines(*_layout(table))}"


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
