"""The tables of a report: on detection, ablation and compression, and on several runs compared.

The terminal and the pages show a table's cells; --json and the figures' CSV files hold its data.
"The paper" is Gema, Alex and Minervini (arXiv 2607.01002).
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import PurePath

import numpy as np

from locos._detectors import DETECTORS, main_of
from locos._names import (
    CIRCUIT,
    INTACT,
    LITERAL,
    NO_HEAD,
    NO_NEEDLE,
    PROBES,
    TEXT,
    UNANSWERABLE,
    parse_mode,
    parse_ranking,
    parse_task,
)
from locos._report import findings
from locos._report.comparison import Comparison, probe_differences
from locos._report.formatting import (
    WHY_NONE_LEARNED,
    Data,
    Table,
    count,
    cut_count,
    estimate,
    interval,
    metric_name,
    mode_name,
    number,
    signed,
    task_name,
)
from locos._report.regression import overview, regressions
from locos._report.results import GRADED, ModeResults, Paired, RunReport, whole_tasks
from locos._run.records import CUT, AblationRow, Estimate, Manifest
from locos._run.scores import Scores
from locos._stats import best_first, resampled_means

_STAR_NOTE = "A star means p<0.05 in a paired sign-flip test"
# How many heads a table lists.
TOP_HEADS = 10
# The detectors for what a head writes from the needle, and for how much it attends there.
WRITES, READS = "locos", "attention"
# The paper's conditions, as (the paper's label, our name for the ranking, k).
_CONDITIONS = (
    ("intact", INTACT, 0),
    *(("LOCOS", "locos", k) for k in (5, 10, 20, 50)),
    ("Wu/NIAH", "wu@niah", 50),
    ("Wu/NoLiMa", "wu", 50),
    ("attention", "attention", 50),
    ("random", "random", 50),
)
# ROUGE-L on NoLiMa under each of _CONDITIONS, by the last part of the model's Hub name.
_ROUGE_L = {
    "Qwen3-8B": (0.40, 0.32, 0.32, 0.14, 0.00, 0.29, 0.34, 0.15, 0.39),
    "Qwen3-14B": (0.72, 0.70, 0.68, 0.39, 0.00, 0.46, 0.05, 0.01, 0.70),
    "Qwen3-32B": (0.67, 0.66, 0.59, 0.43, 0.08, 0.62, 0.69, 0.35, 0.65),
    "gemma-3-12b-it": (0.52, 0.34, 0.34, 0.24, 0.00, 0.06, 0.43, 0.02, 0.47),
    "gemma-3-27b-it": (0.53, 0.44, 0.37, 0.37, 0.20, 0.46, 0.49, 0.05, 0.50),
    "Olmo-3.1-32B-Instruct": (0.29, 0.22, 0.21, 0.14, 0.00, 0.17, 0.13, 0.05, 0.34),
}
# Accuracy with step-by-step reasoning: intact, and without the top 50 LOCOS heads.
_DOWNSTREAM = {"Qwen3-8B": {"musique:steps": (0.55, 0.08), "babilong:steps": (0.62, 0.20)}}


def run_statistics(report: RunReport) -> dict[str, Data]:
    """The statistics for --json and CSV: every metric on the main tasks, accuracy on the others."""
    found = appendix(report) + circuit_heads(report)
    for results in report.all_modes:
        for task in results.tasks:
            for metric in (*GRADED, "kl") if task in results.main_tasks else ["accuracy"]:
                found += task_statistics(results, task, metric)
        found += against_paper(report.run.manifest, results)
    return by_key(found)


def by_key(tables: Iterable[Table]) -> dict[str, Data]:
    """The tables' data, joined where they share a key."""
    found: dict[str, Data] = {}
    for table in (table for table in tables if table.key):
        found.setdefault(table.key, []).extend(table.data)
    return found


def top_heads(report: RunReport, main: Scores) -> list[Table]:
    learned = main.detector == CIRCUIT
    best = [
        [f"{layer}-{head}", number(score, "score"), "" if learned else interval(low, high, "score")]
        for layer, head, score, low, high in (row.values() for row in main.to_table()[:TOP_HEADS])
    ]
    others = [
        [detector, " ".join(report.best(detector, TOP_HEADS)) or "none: the best score is 0"]
        for detector in report.scores
        if detector != main.detector
    ]
    title = f"Top heads by {main.detector} (layer-head, from 0)"
    return [
        Table(title, ["head", "score", "95% interval"], best, WHY_NONE_LEARNED * learned),
        Table("", ["detector", "top heads"], others, names=2),
    ]


def circuit_heads(report: RunReport) -> list[Table]:
    """Empty if no paths were measured."""
    if not (senders := report.senders):
        return []
    table = Table(
        f"The circuit of the top {count(len(senders), f'{senders[0].heads} head')}",
        ["head", "role", "attention", "direct effect", "indirect effect"],
        [],
        "Attention is on the evidence while the answer is written, and a feeder may read it "
        "earlier. The effects are the LOCOS score that blinding a head takes from itself and from "
        f"later heads, on {count(senders[0].direct.n, 'probe')}. A writer adds to the answer's "
        "logit, and a feeder makes later heads do so.",
        names=2,
        key="circuit-heads",
    )
    for each in senders:
        effects = {"direct": each.direct, "indirect": each.indirect}
        cells = (estimate(effect, "effect") for effect in effects.values())
        table.rows.append([each.head, each.role, number(each.attention), *cells])
        table.data.append(each.model_dump(exclude={*effects, "examples"}))
        for name, effect in effects.items():
            table.data[-1] |= _columns(name, (effect.value, effect.ci_low, effect.ci_high))
    return [table]


def sufficiency(report: RunReport) -> Iterator[Table]:
    for results, task in whole_tasks([report.kept] if report.kept else []):
        yield ablation_table(results, task)
        yield from task_statistics(results, task)


def appendix(report: RunReport) -> list[Table]:
    """The analyses that only some runs have the data for."""
    tables = _causal_agreement(report), _non_literal_share(report), _mediation(report)
    return [table for table in tables if table]


def _causal_agreement(report: RunReport) -> Table:
    scores, sizes = report.scores, _sizes(report)
    total = len(report.run.manifest.model.shape.heads)
    table = Table(
        "Agreement with activation patching",
        ["detectors", "Spearman", "Kendall", *(f"top {k}" for k in sizes)],
        [],
        f"Rank correlations over all {total:,} heads, and top heads shared (expected by chance).",
        key="causal-agreement",
    )
    causal = sorted(name for name, detector in DETECTORS.items() if detector.causal)
    for a, b in combinations([name for name in (WRITES, *causal) if name in scores], 2):
        by_k = [Comparison.of(scores[a], scores[b], k) for k in sizes]
        row = {"first": a, "second": b, "heads": total}
        row |= {"spearman": by_k[0].spearman, "kendall": by_k[0].kendall}
        for found in by_k:
            row |= {f"shared_{found.k}": len(found.shared), f"chance_{found.k}": found.chance}
        table.rows.append([f"{a} and {b}", *_agreement_cells(by_k)])
        table.data.append(row)
    return table


def _non_literal_share(report: RunReport) -> Table | None:
    """1 - (the answer tokens' contribution) / (the whole needle's), over the top LOCOS heads."""
    run, sizes, parts = report.run, _sizes(report), ("answer-phi", "needle-phi")
    if not {WRITES, *parts} <= set(run.detection.detectors):
        return None
    order = best_first(report.scores[WRITES].values)[: sizes[-1]]
    sums = [run.trial_scores(name)[:, order].cumsum(axis=1, dtype=float) for name in parts]
    # [trials, sizes, answer or needle]
    totals = np.stack(sums, axis=-1)[:, [k - 1 for k in sizes]]
    groups = np.array([trial.group for trial in report.trials if trial.passed])
    counted = np.isfinite(totals).all(axis=(1, 2))
    if len(groups) != len(totals) or not counted.any():
        return None
    table = Table(
        f"What the top {WRITES} heads draw from the needle",
        ["top heads", "whole needle", "answer tokens", "share from other tokens"],
        [],
        "Heads that only copy the answer would have a share near 0%. Contributions are signed, so "
        "it can lie outside 0 to 100%.",
        names=0,
        key="non-literal-share",
    )
    means = totals[counted].mean(axis=0)
    resampled = resampled_means(totals[counted], groups[counted].tolist(), run.manifest.seed)
    for k, (answer, needle), draws in zip(sizes, means, resampled.swapaxes(0, 1), strict=True):
        share = None
        # A share of a total that may be 0 or less has no meaning.
        if needle > 0 and not (draws[:, 1] <= 0).any():
            low, high = np.percentile(1 - draws[:, 0] / draws[:, 1], [2.5, 97.5])
            share = Estimate(value=1 - answer / needle, ci_low=low, ci_high=high, n=counted.sum())
        row = {"k": k, "needle_phi": float(needle), "answer_phi": float(answer)}
        table.data.append(row | _estimate_fields(share))
        phis = number(needle, "score"), number(answer, "score")
        table.rows.append([str(k), *phis, estimate(share) or "undefined"])
    return table


def _mediation(report: RunReport) -> Table | None:
    if (test := report.run.manifest.relay) is None:
        return None
    top, others = f"the top {test.k} of {test.heads}", "random heads of the same layers"
    rows = {
        "none": test.intact,
        top: test.ablated,
        others: test.matched,
        "the top minus the random": test.difference,
    }
    is_shown = test.difference.ci_high < 0 and test.ablated.value < test.intact.value
    verdict = "They do" if is_shown else "They are not shown to"
    return Table(
        f"Do the {test.heads} heads lead the {WRITES} heads to the needle?",
        ["heads ablated", "attention on the needle"],
        [[name, estimate(found)] for name, found in rows.items()],
        f"{verdict}. The mean of {WRITES} heads {', '.join(test.watched)}, at the positions that "
        f"predict the gold answer, on {test.intact.n:,} held-out trials. Ablation: "
        f"{mode_name(test.mode)}. Random draws: {test.draws}.",
        key="relay",
        data=[{"ablated": name, **found.model_dump()} for name, found in rows.items()],
    )


def _estimate_fields(row: AblationRow | Estimate | None) -> dict[str, float | None]:
    return {key: getattr(row, key, None) for key in Estimate.model_fields}


def _sizes(report: RunReport) -> list[int]:
    total = len(report.run.manifest.model.shape.heads)
    return [k for k in (10, 20, 50) if k < total] or [total]


def _agreement_cells(by_k: Sequence[Comparison]) -> list[str]:
    cells = ["none" if r is None else f"{r:z.2f}" for r in (by_k[0].spearman, by_k[0].kendall)]
    return cells + [f"{len(c.shared)} ({c.chance:.1f})" for c in by_k]


def ablation_table(results: ModeResults, task: str, without: str = "") -> Table:
    """One task: the intact model, its baselines and each set of heads. Omits metric ``without``."""
    first, *others = [m for m in results.metrics(task) if m != without] or ["accuracy"]

    def line(label: str, task: str, heads: str, k: int) -> list[str]:
        rest = (estimate(results.get(task, heads, k, metric), metric) for metric in others)
        return [label, str(k), *_with_cut(results, results.get(task, heads, k, first)), *rest]

    rows, (base, options) = [line("intact", task, INTACT, 0)], parse_task(task)
    controls = {"literal": LITERAL, "no needle": NO_NEEDLE, "unanswerable": UNANSWERABLE}
    for label, control in controls.items():
        if base == PROBES and results.intact(control + options):
            rows.append(line(f"intact, {label}", control + options, INTACT, 0))
    if (chance := results.chance(task)) is not None:
        rows.append(["chance", "", number(chance), "", *[""] * len(others)])
    rankings, intact = results.rankings(task), results.intact(task, first)
    rows += [line("no head", task, NO_HEAD, 0)] * results.keeps
    rows += [line(heads, task, heads, k) for heads in rankings for k in results.ks(task, heads)]
    setting = [mode_name(results.mode)] if rankings else []
    setting += [count(intact.n, "trial")] if intact else []
    test = "Sufficiency" if results.keeps else "Ablation"
    title = f"{test} on {task_name(task)} ({'; '.join([*setting, '95% intervals'])})"
    header = ["heads", "k", metric_name(first), CUT, *map(metric_name, others)]
    return Table(title, header, rows)


def other_tasks(results: ModeResults) -> Table:
    """The main ranking and a random control, at the largest k of each task."""
    rows = []
    for task in results.other_tasks:
        metric = "loss" if task == TEXT else "accuracy"
        heads, chance = results.rankings(task)[0], results.chance(task)
        k = results.ks(task, heads)[-1]
        control = None if parse_ranking(heads).control else results.get(task, "random", k, metric)
        found = (results.intact(task, metric), results.get(task, heads, k, metric), control)
        name = f"{task} (loss)" if task == TEXT else task
        about = [name, heads, str(k), "" if chance is None else number(chance)]
        rows.append(about + [cell for row in found for cell in _with_cut(results, row)])
    header = ["task", "heads", "k", "chance", "intact", CUT, "ablated", CUT, "random", CUT]
    return Table(f"Accuracy on other tasks ({mode_name(results.mode)})", header, rows, names=2)


def _with_cut(results: ModeResults, row: AblationRow | None) -> list[str]:
    """Two cells: a row's estimate, and its number of truncated replies."""
    if row is None:
        return ["", ""]
    untagged = f" ({cut_count(n)} untagged)" if (n := results.untagged(row)) else ""
    return [estimate(row, row.metric), cut_count(results.cut(row)) + untagged]


def task_statistics(results: ModeResults, task: str, metric: str = "accuracy") -> list[Table]:
    """The curve summaries and the paired differences. Empty if the task allows no conclusion."""
    measured = metric in results.metrics(task) and results.rankings(task)
    if not measured or findings.why_inconclusive(results, task):
        return []
    # The summaries measure damage, which a rising curve does not show.
    kinds = [differences] if results.keeps else [curve_summaries, differences]
    tables = [kind(results, task, metric) for kind in kinds]
    if most := max(results.cut(row) or 0 for row in results.rows if row.task == task):
        for table in tables:
            table.note += f" Up to {cut_count(most)} replies of a set were cut short by a limit."
    return [table for table in tables if table.data]


def differences(results: ModeResults, task: str, metric: str = "accuracy") -> Table:
    """The main ranking minus the intact model, and minus each other ranking, at each k."""
    leader, *others = results.rankings(task)
    ks = results.ks(task, leader)
    unit = "In percentage points. " if metric == "accuracy" else ""
    meaning = f"Below 0, ablating {leader} does more damage"
    if results.keeps:
        meaning = f"{'Below' if metric == 'kl' else 'Above'} 0, keeping only {leader} does better"
    table = Table(
        f"Paired differences in {metric_name(metric)} on {task_name(task)}",
        [f"{leader} compared with", *(f"k = {k}" for k in ks)],
        [],
        f"{unit}{meaning}. {_STAR_NOTE}, corrected for the number of k.",
        key="paired-differences",
    )
    about = {"mode": results.mode, "task": task, "metric": metric, "heads": leader}
    for other in (INTACT, *[NO_HEAD] * results.keeps, *others):
        gaps = [
            results.difference(task, (leader, k), (other, k if other in others else 0), metric)
            for k in ks
        ]
        name = {INTACT: "intact", NO_HEAD: "no head"}.get(other, other)
        table.rows.append([name, *(signed(gap, metric, len(ks)) for gap in gaps)])
        table.data += [
            {**about, "minus": other, "k": k, **gap._asdict(), "clear": gap.is_clear(len(ks))}
            for k, gap in zip(ks, gaps, strict=True)
            if gap
        ]
    return table


def curve_summaries(results: ModeResults, task: str, metric: str = "accuracy") -> Table:
    """Each ranking's area under its curve, and the heads that it needs to halve the metric."""
    leader, name = results.rankings(task)[0], metric_name(metric)
    ks = results.ks(task, leader)
    table = Table(
        f"Area under each {name} curve on {task_name(task)}",
        ["heads", "area", "difference", f"heads to halve {name}"],
        [],
        f"Area is the curve's mean height over log(1 + k), k = 0 to {max(ks, default=0)}; lower is "
        f"more damage. A difference below 0 means that ablating {leader} does more damage than "
        f"the row's heads. {_STAR_NOTE}.",
        key="curve-summaries",
    )
    # The trapezoid rule, scaled to sum to 1.
    widths = np.diff(np.log1p([0, *ks]))
    weights = (np.append(widths, 0) + np.append(0, widths)) / (2 * widths.sum() or 1)
    curves = {heads: [(INTACT, 0), *((heads, k) for k in ks)] for heads in results.rankings(task)}
    for heads, curve in curves.items():
        # Areas are comparable only over the same k, so a ranking that lacks one is left out.
        own = results.paired(task, curve, metric)
        both = results.paired(task, curves[leader] + curve, metric)
        if not (ks and own and both):
            continue
        area = own.contrast(weights)
        gap = None if heads == leader else both.contrast([*weights, *-weights])
        # Halving makes no sense for a log-probability.
        halving = None if metric == "gold_logprob" else _halving(own, ks)
        needed = _halving_cell(*halving, ks[-1]) if halving else ""
        table.rows.append([heads, estimate(area, metric), signed(gap, metric), needed])
        table.data.append(
            {"mode": results.mode, "task": task, "metric": metric, "heads": heads}
            | {"largest_k": ks[-1], "n": area.n, **_columns("area", area), "leader": leader}
            | {**_columns("leader_minus", gap), "leader_minus_p": gap.p if gap else None}
            | _columns("k_to_halve", halving)
        )
    return table


def _halving(curve: Paired, ks: list[int]) -> tuple[float, float, float]:
    """The smallest k that halves the intact value, and its interval. Infinite where none does."""

    def smallest(means: np.ndarray) -> np.ndarray:
        halved = means[..., 1:] <= means[..., :1] / 2 + 1e-9
        return np.where(halved, ks, math.inf).min(axis=-1)

    found = float(smallest(curve.values.mean(axis=0)))
    resampled = resampled_means(curve.values, curve.groups, curve.seed)
    low, high = np.percentile(smallest(resampled), [2.5, 97.5], method="nearest")
    low, high = min(low, found), max(high, found)
    k, low, high = (int(k) if k < math.inf else k for k in (found, low, high))
    return k, low, high


def _halving_cell(found: float, low: float, high: float, largest: int) -> str:
    if found == math.inf:
        return f"more than {largest}" if low == high else f"probably more than {largest}"
    if high == math.inf:
        return f"{found}, perhaps more"
    return f"{found}" if low == high else f"{found} [{low}, {high}]"


def _columns(name: str, values: Sequence[float] | None) -> dict[str, float | None]:
    """A value and its interval as three columns, with None for what is missing or infinite."""
    names = (name, f"{name}_ci_low", f"{name}_ci_high")
    ends = zip(names, values or [math.nan] * 3, strict=False)
    return {n: v if math.isfinite(v) else None for n, v in ends}


def against_paper(manifest: Manifest, results: ModeResults) -> Iterator[Table]:
    """This run beside the paper's results. Yields nothing unless it followed their protocol."""
    mode, scope, _ = parse_mode(results.mode)
    paper_mode = mode == "query-mean" and scope == "all"
    if manifest.settings.get("preset") != "paper" or not paper_mode or not results.named(PROBES):
        return
    name = PurePath(manifest.model.name).name.lower()
    matched = [model for model in _ROUGE_L if model.lower() == name]
    models = matched or list(_ROUGE_L)
    data: Data = []
    cells = []
    for label, task, metric, heads, k, figures in _published(models, results):
        own = results.get(task, heads, k, metric)
        about = {"mode": results.mode, "task": task, "metric": metric, "heads": heads, "k": k}
        measured = _estimate_fields(own) | {CUT: results.cut(own)}
        data += [
            {**about, **measured, "published_model": model, "published": figure}
            for model, figure in zip(models, figures, strict=True)
        ]
        # Format accuracy like ROUGE-L, as a fraction, since the paper does.
        ours = [estimate(own, "rouge_l") or "not run", cut_count(results.cut(own))]
        cells.append([label, str(k), *ours, *(number(figure, "rouge_l") for figure in figures)])
    columns = [model.removesuffix("-it").removesuffix("-Instruct") for model in models]
    whose = f"for {models[0]}" if matched else "for the paper's six models, not for this one"
    yield Table(
        f"Beside the paper: ROUGE-L on NoLiMa ({mode_name(results.mode)})",
        ["heads", "k", "this run", CUT, *(["published"] if matched else columns)],
        cells,
        f"Published values are {whose}. ROUGE-L was read from the paper's figures, to about 0.01.",
        key="published",
        data=data,
    )


def _published(
    models: list[str], results: ModeResults
) -> Iterator[tuple[str, str, str, str, int, list[float]]]:
    """Each published result, as (label, task, metric, heads, k, its value for each model)."""
    for place, (label, heads, k) in enumerate(_CONDITIONS):
        figures = [_ROUGE_L[model][place] for model in models]
        yield label, results.main_tasks[0], "rouge_l", heads, k, figures
    tasks = _DOWNSTREAM.get(models[0], {}) if len(models) == 1 else {}
    for task in results.tasks:
        if parse_task(task).base in tasks:
            intact, ablated = tasks[parse_task(task).base]
            yield f"intact, {task} accuracy", task, "accuracy", INTACT, 0, [intact]
            yield f"LOCOS, {task} accuracy", task, "accuracy", "locos", 50, [ablated]


def _not_compared(a: RunReport, b: RunReport, is_alike: bool) -> Table:
    """Why two runs' heads cannot be compared. The figures still show them side by side."""
    cause = "The runs have no detector in common." if is_alike else "The models differ in shape."
    ranked = [r.scores[r.run.main_detector] for r in (a, b) if r.scores]
    return Table(
        f"The heads of {b.label} are not compared with those of {a.label}",
        ["run", "shape", "trials"],
        [[r.label, str(r.run.manifest.model.shape), f"{r.run.detection.trials:,}"] for r in (a, b)],
        f"{cause} {probe_differences(*ranked) if len(ranked) == 2 else ''}".strip(),
        names=2,
    )


def between_runs(reports: Sequence[RunReport], hide_paths: bool = False) -> Iterator[Table]:
    """Any verdicts, and then each run against the first one of its shape."""
    steps = list(regressions(reports))
    if any(step.pairs for step in steps):
        yield overview(steps)
    for step in steps:
        a, b = step.a, step.b
        if step.pairs:
            yield from step.tables(f"RUN{reports.index(a) + 1}" * hide_paths)
        shared = [name for name in a.scores if name in b.scores]
        if not step.is_alike or (main := main_of(shared)) is None:
            yield _not_compared(a, b, step.is_alike)
            continue
        found = {name: Comparison.of(a.scores[name], b.scores[name], a.top_k) for name in shared}
        pair = {"a": a.label, "b": b.label}
        unlike = f"{found[main].note} " if found[main].note else ""
        data: Data = [
            {**pair, "detector": name, "spearman": c.spearman, "kendall": c.kendall, "k": c.k}
            | {"overlap": c.overlap, "shared": len(c.shared), "chance": c.chance, "note": c.note}
            for name, c in found.items()
        ]
        yield Table(
            f"From {a.label} to {b.label}",
            ["detector", "Spearman", "Kendall", f"top {a.top_k}"],
            [[name, *_agreement_cells([c])] for name, c in found.items()],
            f"{unlike}Rank correlations over all heads, and top heads shared (expected by chance).",
            key="run-agreement",
            data=data,
        )
        moved = found[main].to_table()[: len(found[main].moved)]
        if moved:
            yield Table(
                f"The {main} heads that moved most from {a.label} to {b.label}",
                ["head", "rank before", "rank after", "score before", "score after"],
                [
                    [f"{r['layer']}-{r['head']}", str(r["rank_a"]), str(r["rank_b"])]
                    + [number(r[side], "score") for side in ("score_a", "score_b")]
                    for r in moved[:TOP_HEADS]
                ],
                f"{unlike}Of the heads in the top {a.top_k} of either run. Where the runs passed "
                "different trials, the scores are over those that both scored.",
                key="moved-heads",
                data=[{**pair, "detector": main, **row} for row in moved],
            )
