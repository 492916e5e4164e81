"""One or more runs as a single HTML page that needs no network."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from locos._files import write_atomic
from locos._report import analyses, findings, words
from locos._report.ablation import RECALL_TASKS, Sweep, is_downstream, is_probe_kind
from locos._report.answers import answers_data
from locos._report.charts import Chart, charts
from locos._report.comparisons import curve_summaries, differences
from locos._report.explorer import explorer_data
from locos._report.figures import inline_svg, looks_for
from locos._report.findings import Finding
from locos._report.outcomes import GRADED
from locos._report.published import beside_published
from locos._report.subjects import Subject, load
from locos._report.tables import Table, ablation_table, compression_table
from locos._report.templates import render
from locos._run.folder import Run
from locos._run.records import TrialRecord

_FAILURES_SHOWN = 30
_REASONS_SHOWN = 8


def write_report(runs: Sequence[Run], path: Path) -> None:
    subjects = load(runs)
    views, explorers = [], []
    for subject in subjects:
        trials = subject.run.trials()
        views.append(_view(subject, trials))
        if subject.scores:
            explorers.append(explorer_data(subject, trials, len(subjects)))
    answers = [task for subject in subjects for task in answers_data(subject, len(subjects))]
    every = charts(subjects)
    page = render(
        "report.html",
        runs=views,
        sections=_sections(every),
        metrics=list(dict.fromkeys(chart.metric for chart in every if chart.metric)),
        data={"runs": explorers, "answers": answers},
        words=words,
    )
    write_atomic(path, page)


def _sections(every: list[Chart]) -> dict[str, list[tuple[Chart, list[Markup]]]]:
    chosen = looks_for(every)
    sections: dict[str, list[tuple[Chart, list[Markup]]]] = {}
    for chart in every:
        # matplotlib escapes the text that it writes into an SVG.
        drawn = [Markup(inline_svg(chart, panel, chosen)) for panel in chart.panels]
        sections.setdefault(chart.section, []).append((chart, drawn))
    return sections


def _view(subject: Subject, trials: list[TrialRecord]) -> dict[str, Any]:
    run, manifest = subject.run, subject.run.manifest
    failed = [trial for trial in trials if not trial.passed]
    detector = run.detection.main_detector
    top = subject.scores[detector].to_table()[:5] if detector else []
    budgets = run.compression()
    return {
        "label": subject.label,
        "manifest": manifest,
        "detection": run.detection,
        "detector": detector,
        "top": [f"{row['layer']}-{row['head']}" for row in top],
        "headlines": _headlines(subject),
        "warnings": findings.warnings(run),
        "sweeps": [_sweep_view(sweep) for sweep in subject.sweeps],
        "published": list(filter(None, (beside_published(manifest, s) for s in subject.sweeps))),
        "appendix": analyses.of_detectors(subject, trials),
        "compression": compression_table(budgets) if budgets else None,
        "failed": len(failed),
        "failures": failed[:_FAILURES_SHOWN],
        "reasons": Counter(t.reason or "no reason given" for t in failed).most_common(
            _REASONS_SHOWN
        ),
        "commands": [shlex.join(command) for command in manifest.commands],
        "settings": json.dumps(manifest.settings, indent=2, ensure_ascii=False),
        "pilot": _pilot(run),
    }


def _headlines(subject: Subject) -> list[tuple[Finding, str]]:
    """Each finding, with the ablation mode that it holds for."""
    if subject.sweeps:
        return [(findings.finding(sweep), words.mode_name(sweep.mode)) for sweep in subject.sweeps]
    if subject.scores:
        sentence = "The heads are ranked, but no ablation has tested whether the model needs them."
        return [(Finding("not tested", sentence), "")]
    return [(Finding("no conclusion", findings.why_unranked(subject.run.detection)), "")]


def _sweep_view(sweep: Sweep) -> dict[str, Any]:
    def judged(tasks: list[str]) -> list[Finding]:
        return [findings.finding(sweep, task) for task in tasks]

    dissociation = findings.dissociation_finding(sweep)
    blocked = [t for t in sweep.tasks if t in RECALL_TASKS and findings.obstacle(sweep, t)]
    return {
        "mode": words.mode_name(sweep.mode),
        "kinds": judged(list(filter(is_probe_kind, sweep.tasks))),
        "dissociation": list(dict.fromkeys(filter(None, [dissociation, *judged(blocked)]))),
        "downstream": [
            findings.finding(sweep, task, largest_k=True)
            for task in sweep.tasks
            if is_downstream(task) and not sweep.is_part(task)
        ],
        "statistics": [
            (metric, found)
            for metric in GRADED
            for analysis in (curve_summaries, differences)
            if (found := analysis(sweep, sweep.main_task, metric))
        ],
        "differences": {t: differences(sweep, t) for t in sweep.tasks if t != sweep.main_task},
        "tables": {task: ablation_table(sweep, task, sweep.metrics(task)) for task in sweep.tasks},
    }


def _pilot(run: Run) -> Table:
    rows = [
        [
            result.kind,
            f"{result.level} (chosen)" if result.chosen else result.level,
            words.number(result.accuracy),
            words.number(result.chance),
            str(result.n),
        ]
        for result in run.manifest.pilot
    ]
    return Table(["kind", "level", "accuracy", "chance", "trials"], rows, names=2)
