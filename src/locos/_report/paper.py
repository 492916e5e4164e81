"""The analyses of Gema, Alex and Minervini (arXiv 2607.01002), and their published results.

They are about particular detectors, so this is the one file of the report that names any.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import PurePath

import numpy as np

from locos._comparison import Comparison
from locos._detectors import DETECTORS
from locos._names import INTACT, PROBES, parse_mode, parse_ranking, parse_task
from locos._report.results import ModeResults, controls_for
from locos._report.subjects import Subject
from locos._report.tables import Data, Table
from locos._report.words import estimate, mode_name, number, tally
from locos._run.records import CUT, Estimate, Manifest
from locos._stats import best_first, resampled_means

# What a head writes from the needle, and how much it looks there.
WRITES, READS = "locos", "attention"
_PARTS = ("answer-phi", "needle-phi")
_SIZES = (10, 20, 50)
# Each as its label, and the heads and k that a run calls it by.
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


def questions(rankings: list[str]) -> dict[str, list[str]]:
    """The rankings that each of the first three research questions compares."""
    contrasted = [WRITES, READS] if {WRITES, READS} <= set(rankings) else []
    top = [name for name in rankings if not parse_ranking(name).control][:1]
    bottom, *random = controls_for("".join(top), rankings)
    return {
        "rq1": [
            n for n in rankings if parse_ranking(n).control != "bottom" and n not in contrasted[1:]
        ],
        "rq2": contrasted,
        "rq3": [*top, bottom, *random] if bottom in rankings else [],
    }


def appendix(subject: Subject) -> list[Table]:
    tables = _causal_agreement(subject), _non_literal_share(subject), _relay(subject)
    return [*filter(None, tables)]


def agreement_cells(by_k: Sequence[Comparison]) -> list[str]:
    correlations = (
        "none" if r is None else f"{r:z.2f}" for r in (by_k[0].spearman, by_k[0].kendall)
    )
    return [*correlations, *(f"{len(c.shared)} ({c.chance:.1f})" for c in by_k)]


def _sizes(subject: Subject) -> list[int]:
    total = len(subject.run.manifest.model.shape.heads)
    return [k for k in _SIZES if k < total] or [total]


def _causal_agreement(subject: Subject) -> Table:
    scores, sizes = subject.scores, _sizes(subject)
    total = len(subject.run.manifest.model.shape.heads)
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
        table.rows.append([f"{a} and {b}", *agreement_cells(by_k)])
        table.data.append(row)
    return table


def _non_literal_share(subject: Subject) -> Table | None:
    """1 - answer / needle, with both summed over the top LOCOS heads and over the trials."""
    run, sizes = subject.run, _sizes(subject)
    if not {WRITES, *_PARTS} <= set(run.detection.detectors):
        return None
    order = best_first(subject.scores[WRITES].values)[: sizes[-1]]
    sums = [run.trial_scores(name)[:, order].cumsum(axis=1, dtype=float) for name in _PARTS]
    # [trials, sizes, answer or needle]
    totals = np.stack(sums, axis=-1)[:, [k - 1 for k in sizes]]
    groups = np.array([trial.group for trial in subject.trials if trial.passed])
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
        table.data.append(
            row | (share.model_dump() if share else dict.fromkeys(Estimate.model_fields))
        )
        table.rows.append(
            [str(k), f"{needle:#.3g}", f"{answer:#.3g}", estimate(share) or "undefined"]
        )
    return table


def _relay(subject: Subject) -> Table | None:
    if (relay := subject.run.manifest.relay) is None:
        return None
    top, others = f"the top {relay.k} of {relay.heads}", "random heads of the same layers"
    rows = {
        "none": relay.intact,
        top: relay.ablated,
        others: relay.matched,
        "the top minus the random": relay.difference,
    }
    verdict = "They are not shown to"
    if relay.difference.ci_high < 0 and relay.ablated.value < relay.intact.value:
        verdict = "They do"
    return Table(
        f"Do the {relay.heads} heads lead the {WRITES} heads to the needle?",
        ["heads ablated", "attention on the needle"],
        [[name, estimate(found)] for name, found in rows.items()],
        f"{verdict}. The mean of {WRITES} heads {', '.join(relay.watched)}, in the rows that "
        f"predict the gold, on {relay.intact.n:,} held-out trials. Ablation: "
        f"{mode_name(relay.mode)}. Random draws: {relay.draws}.",
        key="relay",
        data=[{"ablated": name, **found.model_dump()} for name, found in rows.items()],
    )


def beside_published(manifest: Manifest, results: ModeResults) -> Iterator[Table]:
    """One table, if the run followed the paper's protocol."""
    mode, decode, _ = parse_mode(results.mode)
    paper_mode = mode == "query-mean" and not decode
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
        measured = {key: getattr(own, key, None) for key in Estimate.model_fields}
        data += [
            {
                **about,
                **measured,
                CUT: results.cut(own),
                "published_model": model,
                "published": figure,
            }
            for model, figure in zip(models, figures, strict=True)
        ]
        # The paper writes accuracy as a fraction too.
        ours = [estimate(own, "rouge_l") or "not run", tally(results.cut(own))]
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
    for place, (label, heads, k) in enumerate(_CONDITIONS):
        figures = [_ROUGE_L[model][place] for model in models]
        yield label, results.main_tasks[0], "rouge_l", heads, k, figures
    tasks = _DOWNSTREAM.get(models[0], {}) if len(models) == 1 else {}
    for task in results.tasks:
        if parse_task(task).base not in tasks:
            continue
        intact, ablated = tasks[parse_task(task).base]
        yield f"intact, {task} accuracy", task, "accuracy", INTACT, 0, [intact]
        yield f"LOCOS, {task} accuracy", task, "accuracy", "locos", 50, [ablated]
