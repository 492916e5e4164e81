"""The results of ablation and compression. The journal holds them; their files are a view of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from locos._errors import warn
from locos._names import PARAMETRIC, parse_task
from locos._run.dissociation import parametric_rows
from locos._run.folder import DamagedRunError, Run
from locos._run.journal import Journal, content_key
from locos._run.records import (
    ABLATION_FILES,
    COMPRESSION_FILES,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    CompressionRow,
    Condition,
    DivergenceRow,
)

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
