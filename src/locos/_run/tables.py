"""The results of ablation and compression. The journal holds them; their files are a view of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from locos._errors import warn
from locos._names import PARAMETRIC, PARAMETRIC_TASKS, PROBES, parse_task
from locos._run.folder import DamagedRunError, Run
from locos._run.journal import Journal, content_key
from locos._run.records import (
    ABLATION_FILES,
    COMPRESSION_FILES,
    NOTHING_ABLATED,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    CompressionRow,
    Condition,
    DivergenceRow,
)
from locos._stats import RESAMPLES, proportion_interval

# By condition and by id, a trial's outputs over the draws.
Results = dict[Condition, dict[str, list[AblationOutput]]]


def pooled(outputs: Iterable[AblationOutput]) -> Iterator[AblationOutput]:
    """The replies to the parametric tasks, as those of one task for each grader."""
    for output in outputs:
        name, options = parse_task(output.task)
        if name in PARAMETRIC_TASKS:
            own = {"id": f"{name}/{output.id}", "group": f"{name}/{output.group}", "kind": name}
            yield output.model_copy(update={"task": PARAMETRIC + options, **own})


def probes_beside(recall: str, tasks: Iterable[str]) -> str | None:
    """The probes with the same grader as ``recall``, or else any: no grader changes ROUGE-L."""
    same = PROBES + parse_task(recall).options
    probes = (task for task in tasks if parse_task(task).base == PROBES)
    return min(probes, key=lambda task: (task != same, task), default=None)


def parametric_rows(outputs: Sequence[AblationOutput], seed: int) -> list[AblationRow]:
    """Accuracy over all parametric tasks, and DS = (R0 - Rk) / R0 - (P0 - Pk) / P0.

    R is ROUGE-L on the probes and P the parametric accuracy.
    """
    asked, recalls = _by_task(outputs), _by_task(pooled(outputs)).items()
    return [row for task, recall in recalls for row in _rows(task, recall, asked, seed)]


def _rows(
    task: str, recall: Results, asked: dict[str, Results], seed: int
) -> Iterator[AblationRow]:
    kinds = {each: {draws[0].kind for draws in recall[each].values()} for each in recall}
    for condition, trials in recall.items():
        # Accuracies that pool different tasks cannot be compared.
        if kinds[condition] != kinds.get(NOTHING_ABLATED):
            continue
        right = [fmean(output.correct for output in draws) for draws in trials.values()]
        interval = proportion_interval(right, [draws[0].group for draws in trials.values()], seed)
        yield AblationRow.of(task, condition, "accuracy", interval, len(right))
        probes = probes_beside(task, (name for name in asked if condition in asked[name]))
        if condition == NOTHING_ABLATED or probes is None:
            continue
        rng = np.random.default_rng(seed)
        known = _ratio_to_intact(recall, condition, "correct", rng)
        scores = known - _ratio_to_intact(asked[probes], condition, "rouge_l", rng)
        # Where the intact model scores 0, there is no share to lose.
        if np.isfinite(scores[0]):
            resampled = scores[np.isfinite(scores)]
            low, high = np.percentile(resampled if len(resampled) > 1 else np.nan, [2.5, 97.5])
            found = scores[0], min(low, scores[0]), max(high, scores[0])
            yield AblationRow.of(task, condition, "dissociation", found, len(right))


def _ratio_to_intact(
    results: Results, condition: Condition, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Ablated over intact on the same trials: as measured, then in each resample of the groups."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for trial, draws in results[condition].items():
        if intact := results[NOTHING_ABLATED].get(trial):
            pair = [fmean(getattr(o, metric) for o in each) for each in (draws, intact)]
            totals[draws[0].group] += pair
    if (n := len(totals)) < 2:
        ablated, whole = sum(totals.values(), np.zeros(2))
        return np.array([ablated / whole if whole else np.nan, *[np.nan] * RESAMPLES])
    weights = np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), size=RESAMPLES)])
    ablated, whole = (weights @ np.stack(list(totals.values()))).T
    return ablated / np.where(whole > 0, whole, np.nan)


def _by_task(outputs: Iterable[AblationOutput]) -> dict[str, Results]:
    found: dict[str, Results] = defaultdict(lambda: defaultdict(dict))
    for output in outputs:
        trials = found[output.task][Condition(output.heads, output.k, output.mode)]
        trials.setdefault(output.id, []).append(output)
    return found


_ALL, _POINTS, _HEADS = "table/", "table/point/", "table/heads"
_COMPRESSION, _DIVERGENCE = "table/compression", "table/divergence"


class Point(NamedTuple):
    """One task under one condition: every graded reply, and their means."""

    rows: list[AblationRow]
    outputs: list[AblationOutput]


class Tables:
    """The tables in a journal. Every process of a command has the same."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def conditions(self) -> dict[str, dict[Condition, int]]:
        """By task, those that it was measured under, with their numbers of trials."""
        found: dict[str, dict[Condition, int]] = defaultdict(dict)
        for row in (point["rows"][0] for point in self._journal.section(_POINTS).values()):
            found[row["task"]][Condition(row["heads"], row["k"], row["mode"])] = row["n"]
        return dict(found)

    def draws(self) -> dict[str, dict[Condition, int]]:
        """Likewise, how often each trial was answered: the draws of heads times the seeds."""
        found: dict[str, dict[Condition, int]] = defaultdict(dict)
        for last in (point["outputs"][-1] for point in self._journal.section(_POINTS).values()):
            condition = Condition(last["heads"], last["k"], last["mode"])
            found[last["task"]][condition] = last["draw"] + 1
        return found

    def hash(self) -> str:
        return content_key(self._journal.section(_ALL))

    def head_sets(self) -> list[AblatedHeads]:
        return [AblatedHeads(**each) for each in self._journal.get(_HEADS) or ()]

    def add(self, points: Iterable[Point], sets: Sequence[AblatedHeads]) -> None:
        """What is measured again takes the place of the old; the rest comes last."""
        merged = {(each.heads, each.k, each.draw): each for each in (*self.head_sets(), *sets)}
        self._store(_records(points) | {_HEADS: _dumped(merged.values())})

    def set_compression(
        self, rows: Sequence[CompressionRow], divergence: Sequence[DivergenceRow]
    ) -> None:
        self._store({_COMPRESSION: _dumped(rows), _DIVERGENCE: _dumped(divergence)})

    def clear(self) -> None:
        self._journal.learn(dict.fromkeys(self._journal.section(_ALL)))

    def write_files(self, run: Run) -> None:
        journal = self._journal
        if points := journal.section(_POINTS).values():
            rows = [AblationRow(**row) for point in points for row in point["rows"]]
            outputs = [AblationOutput(**line) for point in points for line in point["outputs"]]
            run.save_ablated_heads(self.head_sets())
            run.save_ablation(rows + parametric_rows(outputs, run.manifest.seed), outputs)
        if stored := journal.get(_COMPRESSION):
            run.save_compression([CompressionRow(**row) for row in stored])
        if stored := journal.get(_DIVERGENCE):
            run.save_divergence([DivergenceRow(**row) for row in stored])

    def _store(self, records: dict[str, Any]) -> None:
        # Compared by hash, since NaN equals nothing.
        known = {key: content_key(self._journal.get(key)) for key in records}
        self._journal.learn({k: v for k, v in records.items() if content_key(v) != known[k]})

    def recover(self, run: Run, *, writes: bool) -> None:
        """Once, as a run is opened: restore what the journal lacks, as after work/ was deleted."""
        known = self._journal.section(_ALL)
        records: dict[str, Any] = {}
        try:
            records = {
                _COMPRESSION: _dumped(run.compression()),
                _DIVERGENCE: _dumped(run.divergence()),
            }
        except DamagedRunError:
            if _COMPRESSION not in known:
                run.manifest.compression = None
                if writes:
                    _give_up(run, COMPRESSION_FILES, "compress")
        try:
            points = _points(run.ablation(), run.ablation_outputs())
            records |= _records(points) | {_HEADS: _dumped(run.ablated_heads())}
        except DamagedRunError:
            if _HEADS not in known and writes:
                _give_up(run, ABLATION_FILES, "ablate")
        self._store({key: each for key, each in records.items() if each and key not in known})


def _give_up(run: Run, files: Sequence[str], command: str) -> None:
    kept = run.set_aside("damaged", files)
    run.save_manifest()
    warn(
        f"The results of {command} are damaged and have no copy in work/. What is left of them is "
        f"in {kept}. Repeat the {command} commands that run.json lists."
    )


def _points(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput]) -> list[Point]:
    found: dict[tuple[Any, ...], Point] = defaultdict(lambda: Point([], []))
    for line in outputs:
        found[line.task, line.heads, line.k, line.mode].outputs.append(line)
    tasks = {task for task, *_ in found}
    for row in rows:
        if parse_task(row.task).base != PARAMETRIC:
            # The rows of one kind of question are called task:kind.
            task = max(
                (t for t in tasks if f"{row.task}:".startswith(f"{t}:")), key=len, default=""
            )
            found[task, row.heads, row.k, row.mode].rows.append(row)
    if not all(point.rows and point.outputs for point in found.values()):
        raise DamagedRunError("ablation.csv and its replies do not match.")
    return list(found.values())


def _records(points: Iterable[Point]) -> dict[str, Any]:
    return {
        _POINTS + content_key(rows[0].task, rows[0].heads, rows[0].k, rows[0].mode): {
            "rows": _dumped(rows),
            "outputs": _dumped(outputs),
        }
        for rows, outputs in points
    }


def _dumped(records: Iterable[Any]) -> list[dict[str, Any]]:
    return [record.model_dump() for record in records]
