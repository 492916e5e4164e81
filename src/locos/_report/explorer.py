"""The data behind the page's heat maps, table of heads and view of one head."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from locos._report.subjects import Subject
from locos._report.words import clipped
from locos._run.records import TrialRecord
from locos._stats import best_first

_BINS = 4
# Prompts within this ratio count as one length.
_ONE_LENGTH = 1.25
_EXAMPLES = 3
# These bound the page's size. Heads with the largest |score| are served first.
_DETAILED_HEADS = 20_000
_QUOTED_TRIALS = 1000


def explorer_data(subject: Subject, trials: Sequence[TrialRecord], runs: int) -> dict[str, Any]:
    """``runs`` is the number of runs that share the page's budget."""
    shape, main = subject.run.manifest.model.shape, subject.run.detection.main_detector
    passed = [trial for trial in trials if trial.passed]
    splits = _splits(passed) if passed else {}
    masks = np.array([mask for bins in splits.values() for mask in bins.values()])
    groups = np.unique([trial.group for trial in passed], return_inverse=True)[1]
    quoted: dict[int, int] = {}
    detectors: dict[str, Any] = {}
    budget, quota = _DETAILED_HEADS // runs, _QUOTED_TRIALS // runs
    for index, name in enumerate(sorted(subject.scores, key=lambda name: name != main)):
        scores = subject.scores[name]
        rank = np.argsort(best_first(scores.values)) + 1
        columns = {"score": scores.values, "low": scores.ci_low, "high": scores.ci_high}
        detectors[name] = {key: _rounded(values) for key, values in columns.items()}
        detectors[name] |= {"rank": rank.tolist(), "trials": scores.trials, "details": None}
        rows = subject.run.trial_scores(name)
        # A detector's own filter leaves rows of NaN.
        counted = ~np.isnan(rows).any(axis=1)
        # A detector from a second probe set has other trials, even if their number is the same.
        if "@" in name or len(rows) != len(passed) or not counted.any():
            continue
        sharing = len(subject.scores) - index
        heads = best_first(np.abs(scores.values))[: budget if name == main else budget // sharing]
        budget -= len(heads)
        rows, kept = rows[:, heads], np.flatnonzero(counted)
        sizes = masks[:, kept].sum(axis=1)
        detectors[name]["binTrials"] = sizes.tolist()
        weights = masks[:, kept] / np.maximum(sizes, 1)[:, None]
        means = weights.astype(np.float32) @ rows[kept]
        best = kept[_best_trials(rows[kept], groups[kept])]
        room = len(quoted) + (quota - len(quoted)) // (min(sharing, 2) if name == main else sharing)
        details = detectors[name]["details"] = {}
        for column, head in enumerate(heads.tolist()):
            picks = best[:, column].tolist()
            if len(quoted) + sum(pick not in quoted for pick in picks) > room:
                picks = []
            details[head] = [
                _rounded(means[:, column]),
                [quoted.setdefault(pick, len(quoted)) for pick in picks],
                _rounded(rows[picks, column]),
            ]
    return {
        "label": subject.label,
        "queryHeads": shape.query_heads,
        "kvHeads": shape.kv_heads,
        "detectors": detectors,
        "splits": [[title, list(bins)] for title, bins in splits.items()],
        "examples": [_quote(passed[index]) for index in quoted],
    }


def _splits(trials: Sequence[TrialRecord]) -> dict[str, dict[str, np.ndarray]]:
    """For each way to split the trials, a mask for each bin that has any."""
    tokens = np.array([trial.prompt_tokens for trial in trials])
    # Prompts built to one length differ by a few tokens, so the bins are equal steps of log length.
    edges = np.geomspace(max(1, tokens.min()), max(1, tokens.max()), _BINS + 1)
    length = np.digitize(tokens, edges[1:-1] if edges[-1] > _ONE_LENGTH * edges[0] else [])
    depth = np.minimum([int(trial.depth * _BINS) for trial in trials], _BINS - 1)
    kinds = np.array([trial.kind for trial in trials])
    step = 100 // _BINS
    return {
        "Prompt length (tokens)": {
            _span(tokens[length == i]): length == i for i in np.unique(length)
        },
        "Depth of the evidence": {
            f"{i * step}–{(i + 1) * step}%": depth == i for i in np.unique(depth)
        },
        "Probe kind": {str(kind): kinds == kind for kind in np.unique(kinds)},
    }


def _span(tokens: np.ndarray) -> str:
    low, high = tokens.min(), tokens.max()
    return f"{low:,}" if low == high else f"{low:,}–{high:,}"


def _best_trials(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[examples, heads]: each head's highest-scoring trials, no two from the same fact."""
    left, best = rows.T.copy(), []
    for _ in range(min(_EXAMPLES, len(np.unique(groups)))):
        best.append(left.argmax(axis=1))
        left[groups[best[-1], None] == groups] = -np.inf
    return np.array(best)


def _quote(trial: TrialRecord) -> dict[str, str]:
    evidence = " … ".join(trial.prompt[start:end] for start, end in trial.evidence)
    return {
        "id": clipped(trial.id, 60),
        "evidence": clipped(evidence, 300),
        "question": clipped(trial.question or "", 200),
        "output": clipped(trial.output, 100),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.3g}") if np.isfinite(value) else None for value in values.tolist()]
