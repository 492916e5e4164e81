"""A run of the paper's protocol beside the results of Gema, Alex and Minervini (2607.01002)."""

from collections.abc import Iterator
from pathlib import PurePath

from locos._report.ablation import Sweep
from locos._report.tables import Analysis, Table
from locos._report.words import estimate, mode_name, number
from locos._run.records import INTACT, PROBES, Manifest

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


def beside_published(manifest: Manifest, sweep: Sweep) -> Analysis | None:
    paper_mode = sweep.mode.removesuffix("+raw") == "query-mean"
    if manifest.settings.get("preset") != "paper" or not paper_mode or PROBES not in sweep.tasks:
        return None
    name = PurePath(manifest.model.name).name.lower()
    matched = [model for model in _ROUGE_L if model.lower() == name]
    models = matched or list(_ROUGE_L)
    rows, cells = [], []
    for label, task, metric, heads, k, figures in _figures(models, sweep):
        own = sweep.get(task, heads, k, metric)
        about = {"mode": sweep.mode, "task": task, "metric": metric, "heads": heads, "k": k}
        measured = {key: getattr(own, key, None) for key in ("value", "ci_low", "ci_high", "n")}
        rows += [
            about | measured | {"published_model": model, "published": figure}
            for model, figure in zip(models, figures, strict=True)
        ]
        # The paper writes accuracy as a fraction too.
        ours = estimate(own, "rouge_l") or "not run"
        cells.append([label, str(k), ours, *(number(figure, "rouge_l") for figure in figures)])
    columns = ["published"] if matched else [_short(model) for model in models]
    whose = f"for {models[0]}" if matched else "for the paper's six models, not for this one"
    return Analysis(
        "published",
        f"Beside the paper: ROUGE-L on NoLiMa ({mode_name(sweep.mode)})",
        f"Published values are {whose}. ROUGE-L was read from the paper's figures, to about 0.01.",
        Table(["heads", "k", "this run", *columns], cells),
        rows,
    )


def _figures(
    models: list[str], sweep: Sweep
) -> Iterator[tuple[str, str, str, str, int, list[float]]]:
    for place, (label, heads, k) in enumerate(_CONDITIONS):
        yield label, PROBES, "rouge_l", heads, k, [_ROUGE_L[model][place] for model in models]
    tasks = _DOWNSTREAM.get(models[0], {}) if len(models) == 1 else {}
    for task in sweep.tasks:
        # After a plus come the sampling options.
        if (name := task.partition("+")[0]) not in tasks or sweep.is_part(task):
            continue
        intact, ablated = tasks[name]
        yield f"intact, {task} accuracy", task, "accuracy", INTACT, 0, [intact]
        yield f"LOCOS, {task} accuracy", task, "accuracy", "locos", 50, [ablated]


def _short(model: str) -> str:
    return model.removesuffix("-it").removesuffix("-Instruct")
