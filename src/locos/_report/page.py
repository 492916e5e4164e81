"""One or more runs as a single HTML page that needs no network, and curves for a notebook."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from locos._files import write_atomic
from locos._names import CIRCUIT, INTACT, PARAMETRIC, TEXT, parse_ranking, parse_task
from locos._report import findings, formatting, tables
from locos._report.charts import Chart, charts, curves
from locos._report.claims import Conclusion
from locos._report.compression import SERVING, plan_view
from locos._report.figures import inline_svgs
from locos._report.findings import evidence, hurts_more, why_inconclusive
from locos._report.formatting import (
    WHY_NO_INTERVAL,
    WHY_NONE_LEARNED,
    clipped,
    count,
    mode_name,
    render,
    selection,
)
from locos._report.results import (
    GRADED,
    ModeResults,
    RunReport,
    by_mode,
    depth_bins,
    length_bins,
    load_reports,
    unique,
    whole_tasks,
)
from locos._report.tables import ablation_table
from locos._run.folder import Run
from locos._run.records import AblationOutput, AblationRow, TrialRecord, is_cut
from locos._run.scores import kv_scores
from locos._stats import best_first, ranks

_EXAMPLES = 3
# These bound the page's size. Heads with the largest |score|, and changed answers, go in first.
_DETAILED_HEADS = 20_000
_QUOTED_TRIALS = 1000
_QUOTED_ANSWERS = 5000


def write_report(runs: Sequence[Run], path: Path) -> None:
    reports = load_reports(runs)
    figures = charts(reports)
    sections: dict[str, list[Any]] = {}
    for chart, drawn in inline_svgs(figures, reports):
        sections.setdefault(chart.section, []).append((chart, drawn))
    page = render(
        "report.html",
        runs=[
            _run_view(r, f"RUN{n}" if len(runs) > 1 else "RUN") for n, r in enumerate(reports, 1)
        ],
        compared=list(tables.between_runs(reports, hide_paths=True)),
        sections=sections,
        metrics=unique(chart.metric for chart in figures if chart.metric),
        data={
            "runs": [heads_data(report, len(runs)) for report in reports if report.scores],
            "answers": [task for report in reports for task in answers_data(report, len(runs))],
        },
        formatting=formatting,
        findings=findings,
    )
    write_atomic(path, page)


def _run_view(report: RunReport, folder: str) -> dict[str, Any]:
    """What the template shows of one run. ``folder`` stands for its path in the commands."""
    manifest, detection, modes = report.run.manifest, report.run.detection, report.modes
    failed = [trial for trial in report.trials if not trial.passed]
    main = detection.main_detector
    swept = ((each, task) for each in report.all_modes for task in each.main_tasks)
    ablated = (name for each, task in swept for name in each.rankings(task))
    return {
        "label": report.label,
        "manifest": manifest,
        "detection": detection,
        "top": report.best(main, 5) if main else [],
        "conclusion": None if report.run.is_only_compressed else Conclusion(report, folder),
        "glossary": {n: text for n in (*report.scores, *ablated) if (text := report.describe(n))},
        "warnings": findings.warnings(report),
        "modes": list(map(_mode_view, modes)),
        "published": [
            table for results in modes for table in tables.against_paper(manifest, results)
        ],
        "sufficiency": list(tables.sufficiency(report)),
        "circuit": tables.circuit_heads(report),
        "appendix": tables.appendix(report),
        "compression": plan_view(report.run),
        "serving": SERVING,
        "failed": failed,
        "early_cut_clause": findings.early_cut_clause(report.trials),
        "reasons": Counter(map(findings.why_failed, failed)).most_common(8),
        "commands": [shlex.join(folder if w == "RUN" else w for w in c) for c in manifest.commands],
        "settings": json.dumps(manifest.settings, indent=2, ensure_ascii=False),
    }


def _damage(results: ModeResults, task: str) -> str:
    """What the leading ranking does to a task at its largest k, beside random heads."""
    rankings = results.rankings(task)
    if not (rankings and results.intact(task)):
        return ""
    if results.keeps:
        return findings.is_enough(results, task, results.rankings(task)[0])[1].sentence
    k = results.ks(task, rankings[0])[-1]
    has_control = rankings[0] != "random" and results.get(task, "random", k)
    baseline = ("random", k) if has_control else (INTACT, 0)
    return hurts_more(results, task, (rankings[0], k), baseline).sentence


def _mode_view(results: ModeResults) -> dict[str, Any]:
    tasks, main = results.tasks, results.main_tasks
    parametric = (task for task in tasks if parse_task(task).is_parametric)
    causes = (why_inconclusive(results, task) for task in parametric)
    numbers = []
    for task in tasks:
        numbers.append(ablation_table(results, task))
        if task not in main:
            numbers += tables.task_statistics(results, task)[-1:]  # Only the paired differences.
    return {
        "mode": mode_name(results.mode),
        "kinds": list(filter(None, (_damage(results, task) for task in results.probe_kinds))),
        "dissociation": [f"No conclusion: {cause}." for cause in causes if cause],
        "statistics": [
            (m, t) for m in GRADED for n in main for t in tables.task_statistics(results, n, m)
        ],
        "numbers": numbers,
    }


def curves_html(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput], seed: int) -> str:
    """Ablation curves and tables for a notebook: HTML with scoped styles and no scripts."""
    parts = []
    for results, task in whole_tasks(by_mode(rows, outputs, seed)):
        metric = results.metrics(task)[0]
        chart = Chart(task, "", "", curves("", results, task, metric))
        shown = [ablation_table(results, task)]
        if metric in GRADED and results.rankings(task):
            shown.append(tables.differences(results, task, metric))
        parts.append((_damage(results, task), chart, shown))
    drawn = inline_svgs([chart for _, chart, _ in parts])
    return render("notebook.html", sections=zip(parts, drawn, strict=True))


def heads_data(report: RunReport, runs: int) -> dict[str, Any]:
    """The data for heads.js: the heat map and the table of heads.

    A head's ``details`` are its mean score in each bin of trials, its example trials and its
    scores on those. The limits on the page's size are divided among its ``runs``.
    """
    shape, main = report.run.manifest.model.shape, report.run.detection.main_detector
    passed = [trial for trial in report.trials if trial.passed]
    splits = _splits(passed) if passed else {}
    masks = np.array([mask for bins in splits.values() for mask in bins.values()])
    groups = np.unique([trial.group for trial in passed], return_inverse=True)[1]
    quoted: dict[int, int] = {}  # From an index into passed to one into the examples.
    detectors: dict[str, Any] = {}
    heads_left, max_quoted = _DETAILED_HEADS // runs, _QUOTED_TRIALS // runs
    for index, name in enumerate(sorted(report.scores, key=lambda name: name != main)):
        scores = report.scores[name]
        detectors[name] = {
            "query": _ranked(scores.values, low=scores.ci_low, high=scores.ci_high),
            "kv": _ranked(kv_scores(scores, shape, "mean").values),
            "about": report.describe(name),
            "caveat": WHY_NO_INTERVAL if np.isnan(scores.ci_low).all() else "",
            "trials": scores.trials,
            "details": None,
        }
        if parse_ranking(name).method == CIRCUIT:
            detectors[name] |= {"caveat": WHY_NONE_LEARNED, "learned": True}
            continue
        rows = report.run.trial_scores(name)
        if len(rows) == len(report.trials):  # It scored the failed trials too.
            rows = rows[[trial.passed for trial in report.trials]]
        # A detector's own filter leaves rows of NaN.
        counted = ~np.isnan(rows).any(axis=1)
        # A detector from a second probe set has other trials, even if their number is the same.
        if parse_ranking(name).probe_set or len(rows) != len(passed) or not counted.any():
            continue
        # The main detector may use all of the limit on heads, and half of that on examples. The
        # others divide what is left evenly.
        remaining = len(report.scores) - index
        head_shares, quote_shares = (
            (1, min(remaining, 2)) if name == main else (remaining, remaining)
        )
        heads = best_first(np.abs(scores.values))[: heads_left // head_shares]
        heads_left -= len(heads)
        most_quoted = len(quoted) + (max_quoted - len(quoted)) // quote_shares
        rows, kept = rows[:, heads], np.flatnonzero(counted)
        sizes = masks[:, kept].sum(axis=1)
        detectors[name]["binTrials"] = sizes.tolist()
        weights = masks[:, kept] / np.maximum(sizes, 1)[:, None]
        means = weights.astype(np.float32) @ rows[kept]
        best = kept[_best_trials(rows[kept], groups[kept])]
        details = detectors[name]["details"] = {}
        for column, head in enumerate(heads.tolist()):
            # A trial on which a head scored nothing is no example of what it does.
            picks = [pick for pick in best[:, column].tolist() if rows[pick, column]]
            if len(quoted) + sum(pick not in quoted for pick in picks) > most_quoted:
                picks = []
            details[head] = [
                _rounded(means[:, column]),
                [quoted.setdefault(pick, len(quoted)) for pick in picks],
                _rounded(rows[picks, column]),
            ]
    return {
        "label": report.label,
        "queryHeads": shape.query_heads,
        "kvHeads": shape.kv_heads,
        "detectors": detectors,
        "splits": [[title, list(bins)] for title, bins in splits.items()],
        "examples": [_quote(passed[index]) for index in quoted],
    }


def answers_data(report: RunReport, runs: int) -> list[dict[str, Any]]:
    """The data for answers.js: each task's questions, and the answers under each set of heads."""
    tasks: dict[str, list[tuple[ModeResults, str, int]]] = {}
    for results in sorted(report.all_modes, key=lambda results: results.keeps):
        for task in results.tasks:
            shown = parse_task(task).base not in (TEXT, PARAMETRIC) and not results.is_part(task)
            if shown and results.outputs(task, INTACT, 0):
                tasks.setdefault(task, []).extend(
                    (results, heads, k)
                    for heads in results.rankings(task)
                    for k in results.ks(task, heads)
                    if results.outputs(task, heads, k)
                )
    quota = max(1, _QUOTED_ANSWERS // (runs * sum(map(len, tasks.values())) or 1))
    return [
        {"label": task if runs == 1 else f"{report.label}: {task}", **_answers(task, sets, quota)}
        for task, sets in tasks.items()
        if sets
    ]


def _answers(task: str, sets: list[tuple[ModeResults, str, int]], quota: int) -> dict[str, Any]:
    """One task's answers, at most ``quota`` for each set of heads."""
    intact = {trial: draws[0] for trial, draws in sets[0][0].outputs(task, INTACT, 0).items()}
    quoted: dict[str, int] = {}
    conditions = []
    for results, heads, k in sets:
        draws = results.outputs(task, heads, k)
        ablated = {trial: draws[trial][0] for trial in intact if trial in draws}
        changed = {t for t, output in ablated.items() if output.correct != intact[t].correct}
        kept = set(sorted(ablated, key=lambda trial: trial not in changed)[:quota])
        note = f"The grade changes on {len(changed):,} of {count(len(ablated), 'question')}"
        if (n := max(map(len, draws.values()))) > 1:
            note += f" in the first of {n} draws"
        note += f" ({mode_name(results.mode)})."
        if cut := sum(is_cut(output.ending) for output in ablated.values()):
            note += f" A limit cut {cut:,} of these replies short."
        if len(kept) < len(ablated):
            note += f" The table has {quota:,}, changes first; ablation_outputs.jsonl has all."
        conditions.append(
            {
                "label": "all but " * results.keeps + selection(heads, k),
                "mode": mode_name(results.mode),
                "leading": heads == results.rankings(task)[0],
                "note": note,
                "answers": [
                    (quoted.setdefault(trial, len(quoted)), _reply(output))
                    for trial, output in ablated.items()
                    if trial in kept
                ],
            }
        )
    questions = [
        {
            "evidence": clipped(output.evidence, 300),
            "question": clipped(output.question or "", 200),
            "gold": clipped(output.answer, 100),
            "intact": _reply(output),
        }
        for output in (intact[trial] for trial in quoted)
    ]
    return {"questions": questions, "conditions": conditions}


def _reply(output: AblationOutput) -> tuple[str, bool, bool]:
    return clipped(output.output, 180), output.correct, is_cut(output.ending)


def _ranked(score: np.ndarray, **bounds: np.ndarray) -> dict[str, list[Any]]:
    """Rounded scores and bounds, with the ranks of the exact scores."""
    columns = {key: _rounded(values) for key, values in {"score": score, **bounds}.items()}
    return {**columns, "rank": ranks(score).tolist()}


def _splits(trials: Sequence[TrialRecord]) -> dict[str, dict[str, np.ndarray]]:
    """For each way to split the trials, a mask for each bin that has any."""
    kinds = np.array([trial.kind for trial in trials])
    return {
        "Prompt length (tokens)": length_bins([trial.prompt_tokens for trial in trials]),
        "Depth of the evidence": depth_bins([trial.depth for trial in trials]),
        "Probe kind": {str(kind): kinds == kind for kind in np.unique(kinds)},
    }


def _best_trials(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[examples, heads]: each head's highest-scoring trials, no two from the same fact."""
    left, best = rows.T.copy(), []
    for _ in range(min(_EXAMPLES, len(np.unique(groups)))):
        best.append(left.argmax(axis=1))
        left[groups[best[-1], None] == groups] = -np.inf
    return np.array(best)


def _quote(trial: TrialRecord) -> dict[str, str]:
    return {
        "id": clipped(trial.id, 60),
        "evidence": clipped(evidence(trial), 300),
        "question": clipped(trial.question or "", 200),
        "output": clipped(trial.output, 100),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.3g}") if math.isfinite(value) else None for value in values.tolist()]
