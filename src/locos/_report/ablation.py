"""The rows of ablation.csv, arranged for look-up."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from locos._report.outcomes import Outcomes
from locos._run.records import (
    CONTROLS,
    INTACT,
    NO_NEEDLE,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
    AblationOutput,
    AblationRow,
)

RECALL_TASKS = (*PARAMETRIC_TASKS, PARAMETRIC)
_NEEDLE_SET = re.compile(rf"({PROBES}|niah|nolima)(:|$)")


def is_probe_kind(task: str) -> bool:
    return task != PROBES and bool(_NEEDLE_SET.match(task))


def is_downstream(task: str) -> bool:
    return not _NEEDLE_SET.match(task) and task.partition(":")[0] not in (*RECALL_TASKS, TEXT)


class Sweep:
    """The results of one ablation mode, with those of the intact model."""

    def __init__(self, mode: str, rows: Sequence[AblationRow], outcomes: Outcomes) -> None:
        self.mode = mode
        self.outcomes = outcomes
        self.rows = [row for row in rows if row.mode == mode or row.heads == INTACT]
        self._curves: dict[tuple[str, str, str], dict[int, AblationRow]] = defaultdict(dict)
        for row in sorted(self.rows, key=lambda row: row.k):
            self._curves[row.task, row.heads, row.metric][row.k] = row

    @property
    def tasks(self) -> list[str]:
        """The tasks that this mode was run on, the pooled probes first."""
        tasks = _unique(row.task for row in self.rows if row.mode == self.mode)
        return sorted((task for task in tasks if task != NO_NEEDLE), key=lambda t: t != PROBES)

    @property
    def main_task(self) -> str:
        return min(self.tasks, key=lambda t: (t != PROBES, t == TEXT, t in RECALL_TASKS))

    def is_part(self, task: str) -> bool:
        """Whether a task is one kind of another's questions, as babilong:qa2 is."""
        whole, _, kind = task.rpartition(":")
        return kind.partition("+")[0] != "steps" and whole in self.tasks

    def rankings(self, task: str) -> list[str]:
        """What was ablated on a task: locos first, the controls last."""
        names = _unique(row.heads for row in self.rows if row.task == task and row.heads != INTACT)
        return sorted(
            names, key=lambda n: CONTROLS.index(n) + 1 if n in CONTROLS else -(n == "locos")
        )

    def metrics(self, task: str) -> list[str]:
        return _unique(
            row.metric for row in self.rows if row.task == task and row.metric != "chance"
        )

    def ks(self, task: str, heads: str) -> list[int]:
        return sorted({row.k for row in self.rows if (row.task, row.heads) == (task, heads)})

    def curve(self, task: str, heads: str, metric: str = "accuracy") -> list[AblationRow]:
        return list(self._curves.get((task, heads, metric), {}).values())

    def get(self, task: str, heads: str, k: int, metric: str = "accuracy") -> AblationRow | None:
        return self._curves.get((task, heads, metric), {}).get(k)

    def intact(self, task: str, metric: str = "accuracy") -> AblationRow | None:
        return self.get(task, INTACT, 0, metric)

    def chance(self, task: str) -> float | None:
        row = self.intact(task, "chance")
        return row.value if row else None


def sweeps(
    rows: Sequence[AblationRow], outputs: Sequence[AblationOutput] = (), seed: int = 0
) -> list[Sweep]:
    """A sweep for each mode, or a single one where only the intact model was measured."""
    modes = _unique(row.mode for row in rows if row.heads != INTACT) or _unique(
        r.mode for r in rows
    )
    found = (Sweep(mode, rows, Outcomes(mode, outputs, seed)) for mode in modes)
    return [sweep for sweep in found if sweep.tasks]


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
