"""One or more runs as a single HTML page that needs no network."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from locos._files import write_atomic
from locos._names import PARAMETRIC, parse_task
from locos._report import analyses, findings, paper, words
from locos._report.charts import charts
from locos._report.explorer import answers_data, heads_data
from locos._report.figures import inline_svgs
from locos._report.findings import Finding, finding
from locos._report.results import GRADED, ModeResults
from locos._report.subjects import Subject, load
from locos._report.tables import ablation_table
from locos._report.templates import render
from locos._run.folder import Run


def write_report(runs: Sequence[Run], path: Path) -> None:
    subjects = load(runs)
    every = charts(subjects)
    sections: dict[str, list[Any]] = {}
    for chart, drawn in inline_svgs(every):
        sections.setdefault(chart.section, []).append((chart, drawn))
    page = render(
        "report.html",
        runs=[_run_view(s, f"RUN{n}" if runs[1:] else "RUN") for n, s in enumerate(subjects, 1)],
        compared=list(analyses.between_runs(subjects)),
        sections=sections,
        metrics=list(dict.fromkeys(chart.metric for chart in every if chart.metric)),
        data={
            "runs": [heads_data(subject, len(runs)) for subject in subjects if subject.scores],
            "answers": [task for subject in subjects for task in answers_data(subject, len(runs))],
        },
        words=words,
        findings=findings,
    )
    write_atomic(path, page)


def _run_view(subject: Subject, folder: str) -> dict[str, Any]:
    manifest, detection, modes = subject.run.manifest, subject.run.detection, subject.modes
    failed = [trial for trial in subject.trials if not trial.passed]
    main = detection.main_detector
    ablated = (name for each in modes for task in each.main_tasks for name in each.rankings(task))
    return {
        "label": subject.label,
        "manifest": manifest,
        "detection": detection,
        "top": subject.best(main, 5) if main else [],
        "headlines": _headlines(subject),
        "glossary": {n: text for n in (*subject.scores, *ablated) if (text := subject.describe(n))},
        "warnings": subject.warnings,
        "modes": list(map(_mode_view, modes)),
        "published": [
            table for results in modes for table in paper.beside_published(manifest, results)
        ],
        "appendix": paper.appendix(subject),
        "compression": subject.compression,
        "failed": failed,
        "cut_early": findings.cut_early(subject.trials),
        "reasons": Counter(map(findings.why_failed, failed)).most_common(8),
        "commands": [shlex.join(folder if w == "RUN" else w for w in c) for c in manifest.commands],
        "settings": json.dumps(manifest.settings, indent=2, ensure_ascii=False),
    }


def _headlines(subject: Subject) -> list[tuple[Finding, str]]:
    """Each finding, with the ablation mode that it holds for."""
    if subject.modes:
        return [
            (finding(r, t), words.mode_name(r.mode)) for r in subject.modes for t in r.main_tasks
        ]
    if subject.run.is_only_compressed and (study := subject.run.manifest.compression):
        return [(Finding("KV cache", study.recommendation), "")]
    if subject.scores:
        sentence = "The heads are ranked, but no ablation has tested whether the model needs them."
        return [(Finding("not tested", sentence), "")]
    return [(Finding("no conclusion", findings.why_unranked(subject.run.detection)), "")]


def _mode_view(results: ModeResults) -> dict[str, Any]:
    tasks, main = results.tasks, results.main_tasks
    parametric = [task for task in tasks if parse_task(task).is_parametric]
    blocked = [finding(results, task) for task in parametric if findings.obstacle(results, task)]
    specific = [findings.dissociation_finding(results, t) for t in results.named(PARAMETRIC)]
    downstream = [task for task in results.downstream if not results.is_part(task)]
    numbers = []
    for task in tasks:
        numbers.append(ablation_table(results, task))
        numbers += analyses.of_task(results, task)[-1:] if task not in main else []
    return {
        "mode": words.mode_name(results.mode),
        "kinds": [finding(results, task) for task in results.probe_kinds],
        "dissociation": dict.fromkeys(filter(None, specific + blocked)),
        "downstream": [finding(results, task, largest_k=True) for task in downstream],
        "statistics": [
            (m, t) for m in GRADED for n in main for t in analyses.of_task(results, n, m)
        ],
        "numbers": numbers,
    }
