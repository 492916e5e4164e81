"""A run as plain text and as JSON. No colour and no boxes, so that it reads the same in a pipe."""

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from locos._errors import InputError, warn
from locos._names import (
    CIRCUIT,
    INTACT,
    KEEP_ONLY,
    PROBES,
    RANDOM_CONTROLS,
    parse_ranking,
    parse_task,
)
from locos._report import findings, tables
from locos._report.claims import SETTLE, Claim, Conclusion
from locos._report.compression import SERVING, plan_view
from locos._report.formatting import Table, control_cut_clause, count, estimate, number, printable
from locos._report.regression import Regression
from locos._report.results import ModeResults, RunReport, by_mode, load_reports
from locos._report.tables import TOP_HEADS, ablation_table
from locos._run.folder import Run
from locos._run.outputs import is_page, require_replaceable
from locos._run.records import FLOOR
from locos._run.scores import Scores, layer_grid
from locos._stats import peak

_NOTE_WIDTH = 78
_MAP_ROWS, _MAP_COLUMNS = 16, 80
# A cell of the heat map gets the first mark whose threshold it reaches, as a share of the peak.
_MARKS = ((0.6, "#"), (0.3, "*"), (0.1, "+"), (-0.1, "."), (-math.inf, "-"))


def summary(run: Run) -> str:
    """Everything, beginning with the conclusion."""
    (report,) = load_reports([run])
    ablation = _warnings(run.manifest.ablation_warnings), *_whole_ablation(report)
    conclusion = _conclusion(report), _sufficiency(report)
    return _blocks(*conclusion, _detection(report), compression_summary(run), *ablation)


def detection_summary(run: Run) -> str:
    return _detection(*load_reports([run]))


def _conclusion(report: RunReport) -> str:
    if report.run.is_only_compressed:
        return ""
    found = Conclusion(report)
    title = _prose(f"The paper's claims on {report.run.manifest.model.name}")
    return "\n".join([title, *map(_claim, found.claims), _prose(*found.notes)]).strip()


def _sufficiency(report: RunReport) -> str:
    if not report.kept:
        return ""
    found = Conclusion(report)
    return "\n".join([*map(_claim, found.sufficiency), _lines(found.other_test)]).strip()


def _claim(claim: Claim) -> str:
    # A command is never wrapped, so that it can be copied.
    return _prose(str(claim)) + ("\n" + _lines(f"  {SETTLE} {claim.command}")) * bool(claim.command)


def _detection(report: RunReport) -> str:
    run = report.run
    detection, model = run.detection, run.manifest.model
    name = f"{model.name}: {model.shape}"
    if run.is_only_compressed:
        return _prose(name)
    title = _prose(name, _detection_statistics(report), findings.pilot_choice(run.manifest.pilot))
    warned = _warnings(findings.detection_warnings(report))
    if detection.main_detector is None:
        return _blocks(title, findings.why_unranked(detection), warned)
    scores = report.scores[detection.main_detector]
    heads, appendix = _tables(tables.top_heads(report, scores)), _tables(tables.appendix(report))
    return _blocks(title, heads, _heat_map(scores, model.shape.layers), appendix, warned)


def ablation_summary(run: Run, measured: Collection[tuple[str, str, int, str]]) -> str:
    """The run's conclusion, and the tables of only the ``measured`` (task, heads, k, mode)."""
    # With --k 0 no head was ablated, so no claim was tested.
    (report,), modes = load_reports([run]), {mode for _, _, k, mode in measured if k}
    conclusion = _conclusion(report) if modes - {KEEP_ONLY} else ""
    enough = _sufficiency(report) if KEEP_ONLY in modes else ""
    warned = _warnings(run.manifest.ablation_warnings)
    floors = {(task, *FLOOR) for task, _, _, mode in measured if mode == KEEP_ONLY}
    on_probes = {heads for task, heads, _, _ in measured if parse_task(task).base == PROBES}
    is_own = on_probes & {each.heads for each in report.senders}
    circuit = _tables(tables.circuit_heads(report)) if is_own else ""
    latest = _latest_ablation(run, {*measured, *floors})
    return _blocks(conclusion, enough, warned, *latest, circuit)


def compression_summary(run: Run) -> str:
    """Empty where the run has no compression results."""
    if (plan := plan_view(run)) is None:
        return ""
    return _blocks(_prose(plan.sentences), _lines(plan.code), _tables(plan.tables), _prose(SERVING))


def comparison_summary(runs: Sequence[Run]) -> str:
    """The verdicts on changed models, and how runs of one shape agree. Empty for one run."""
    return _tables(tables.between_runs(load_reports(runs)))


def update_report(run: Run, *, create: bool = False) -> None:
    """Write report.html if asked to, or if it exists and would otherwise be out of date."""
    page = run.path / "report.html"
    if create or page.exists():
        from locos._report.page import write_report

        try:
            require_replaceable(page, is_page, own=run.path.resolve() / page.name)
        except InputError:
            warn(f"{page} is yours or read-only, so it is left as it was.")
        else:
            write_report([run], page)
            print(f"Report: {page}", file=sys.stderr)


def as_json(run: Run) -> dict[str, Any]:
    (report,) = load_reports([run])
    setup, conclusion = run.manifest.compression, Conclusion(report)
    budgets = {
        "rows": [row.model_dump() for row in run.compression()],
        "divergence": [row.model_dump() for row in run.divergence()],
    }
    return _strict_json(
        {
            "run": str(run.path),
            "claims": list(map(_claim_json, conclusion.claims)),
            "sufficiency": list(map(_claim_json, conclusion.sufficiency)),
            "claim_notes": conclusion.notes,
            "model": run.manifest.model.model_dump(mode="json"),
            "pilot": [result.model_dump() for result in run.manifest.pilot],
            "detection": run.detection.model_dump()
            | {"warnings": findings.detection_warnings(report)},
            "top_heads": {
                name: scores.to_table()[:TOP_HEADS] for name, scores in report.scores.items()
            },
            "ablation": [row.model_dump() for row in run.ablation()],
            "statistics": tables.run_statistics(report),
            "compression": setup.model_dump() | budgets if setup else None,
            "warnings": findings.warnings(report),
        }
    )


def _claim_json(claim: Claim) -> dict[str, Any]:
    remedy = f" {SETTLE} {claim.command}" if claim.command else ""
    return asdict(claim) | {"sentence": claim.sentence + remedy}


def comparison_json(runs: Sequence[Run]) -> dict[str, Any]:
    return _strict_json(tables.by_key(tables.between_runs(load_reports(runs))))


def regression_summary(found: Regression) -> str:
    """The tables, and last of all the verdict."""
    changes, *lost = found.tables()
    notes = (f"Note: {note}" for note in found.notes())
    verdict = "Verdict: {}. {}".format(*found.conclusion)
    return _blocks(_tables([replace(changes, note=""), *lost]), _prose(*notes, verdict))


def regression_json(found: Regression) -> str:
    return json.dumps(_strict_json(found.to_dict()))


def _detection_statistics(report: RunReport) -> str:
    detection = report.run.detection
    if report.run.is_only_evaluated:
        return findings.GIVEN_SCORES * bool(report.scores)
    if detection.forced:
        parts = [f"{count(detection.passed, 'trial')} scored on forced answers, none filtered out"]
    else:
        parts = [f"{detection.passed:,} of {count(detection.trials, 'trial')} passed"]
    if detection.accuracy:
        parts.append(f"accuracy {estimate(detection.accuracy)}")
    if detection.cut is not None:
        early = findings.early_cut_clause(report.trials) if detection.cut else ""
        parts.append(f"{detection.cut:,} cut short by a limit on tokens{early}")
    if detection.chance is not None:
        parts.append(f"chance {number(detection.chance)}")
    if detection.no_needle:
        no_needle = estimate(detection.no_needle) + control_cut_clause(detection)
        parts.append(f"without the needle {no_needle}")
    if detection.unanswerable:
        parts.append(f"same answer to an unanswerable question {estimate(detection.unanswerable)}")
    for name, stable in detection.stability.items():
        shared = f"share {stable:.0%} of the top {detection.stability_k}"
        if name == CIRCUIT:
            parts.append(f"two seeds of {name} {shared}")
        elif name == detection.main_detector:
            parts.append(f"split halves {shared}")
    return "; ".join(parts) + "."


def _heat_map(scores: Scores, layers: int) -> str:
    grid = layer_grid(scores, scores.values, layers, np.nan).T / peak(scores.values)
    # In a large model, one cell covers several heads and layers.
    tall, wide = math.ceil(len(grid) / _MAP_ROWS), math.ceil(layers / _MAP_COLUMNS)
    pad = " " if 2 * layers <= _MAP_COLUMNS else ""
    starts = range(0, layers, wide)
    ticks = "".join(f"{layer:<{5 * (1 + len(pad))}}" for layer in starts[::5])
    lines = [f"Heat map of {scores.detector} (layers across, heads down)", f"      {ticks}"]
    for head in range(0, len(grid), tall):
        marks = (_mark(grid[head : head + tall, layer : layer + wide]) for layer in starts)
        lines.append(f"  {head:>3} {pad.join(marks)}")
    lines.append("  Share of the largest |score|: # 60%  * 30%  + 10%  . near 0  - below -10%")
    if tall * wide > 1:
        block = f"{count(tall, 'head')} x {count(wide, 'layer')}"
        lines.append(f"  A cell is the strongest of {block}.")
    return _lines(*lines)


def _mark(block: np.ndarray) -> str:
    present = block[np.isfinite(block)]
    if not present.size:
        return " "
    strongest = present[np.abs(present).argmax()]
    return next(mark for share, mark in _MARKS if strongest >= share)


def _whole_ablation(report: RunReport) -> Iterator[str]:
    for results in report.modes:
        yield _other_tasks(results)
        for task in results.main_tasks:
            yield _text(ablation_table(results, task, without="contribution"))
            yield _tables(tables.task_statistics(results, task)[:1])
        yield _tables(tables.against_paper(report.run.manifest, results))
    yield _tables(tables.sufficiency(report))
    yield _tables(tables.circuit_heads(report))


def _latest_ablation(run: Run, measured: set[tuple[str, str, int, str]]) -> Iterator[str]:
    every, outputs = run.ablation(), run.ablation_outputs()

    def modes(*also: str) -> list[ModeResults]:
        """The results of the measured rows, and of every row of the rankings in ``also``."""
        rows = [r for r in every if r.heads in also or (r.task, r.heads, r.k, r.mode) in measured]
        return by_mode(rows, outputs, run.manifest.seed)

    # The differences also use the random controls that an earlier command measured.
    controls = {row.heads for row in every if parse_ranking(row.heads).control in RANDOM_CONTROLS}
    controlled = {results.mode: results for results in modes(INTACT, *controls)}
    measured_tasks = {task for task, *_ in measured}
    for results in modes(INTACT):
        for task in (task for task in results.tasks if task in measured_tasks):
            yield _text(ablation_table(results, task, without="contribution"))
            if not all(parse_ranking(name).control for name in results.rankings(task)):
                yield _tables(tables.task_statistics(controlled[results.mode], task)[-1:])


def _other_tasks(results: ModeResults) -> str:
    causes = (findings.why_inconclusive(results, task) for task in results.other_tasks)
    notes = (_prose(f"No conclusion: {cause}.") for cause in causes if cause)
    return "\n".join([_text(tables.other_tasks(results)), *notes])


def _tables(shown: Iterable[Table]) -> str:
    return _blocks(*map(_text, shown))


def _text(table: Table) -> str:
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
    """The sentences that are not empty: wrapped on a terminal, and one line each in a pipe."""
    if not sys.stdout.isatty():
        return _lines(*filter(None, sentences))
    width = max(40, shutil.get_terminal_size().columns)
    wrapper = textwrap.TextWrapper(width, break_on_hyphens=False)
    return "\n".join(wrapper.fill(printable(sentence)) for sentence in sentences if sentence)


def _lines(*lines: str) -> str:
    return "\n".join(printable(line).rstrip() for line in lines)


def _blocks(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block)


def _strict_json(data: dict[str, Any]) -> dict[str, Any]:
    """NaN and infinity, which JSON lacks, become None."""
    strict: dict[str, Any] = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return strict
