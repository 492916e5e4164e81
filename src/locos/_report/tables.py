"""Tables of results as text cells, shared by the terminal and the pages."""

from dataclasses import dataclass, field
from typing import Any

from locos._names import INTACT, LITERAL, NO_NEEDLE, PROBES, parse_task
from locos._report import words
from locos._report.results import ModeResults
from locos._report.words import estimate, number, tally
from locos._run.records import CUT, AblationRow

# Numbers for JSON and CSV, a dict a row.
Data = list[dict[str, Any]]
_WHY_CUT = (
    "cut: the replies that a limit on tokens ended, which may be wrong for that reason alone. "
    "Allow more new tokens to let them finish."
)


@dataclass
class Table:
    """A column without any text is not shown."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    # How many columns, from the left, hold names and not numbers.
    names: int = 1
    # A table of statistics also has its numbers, and their key in JSON, which names its CSV too.
    key: str = ""
    data: Data = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def columns(self) -> list[tuple[str, ...]]:
        return [column for column in zip(self.header, *self.rows, strict=True) if any(column[1:])]

    @property
    def notes(self) -> list[str]:
        cut = any(name == CUT and set(cells) - {"", "0"} for name, *cells in self.columns)
        lacking = any(words.NO_INTERVAL in cell for row in self.rows for cell in row)
        return [
            *[self.note] * bool(self.note),
            *[_WHY_CUT] * cut,
            *[words.WHY_NO_INTERVAL] * lacking,
        ]


def with_cut(results: ModeResults, row: AblationRow | None) -> list[str]:
    return [estimate(row, row.metric), tally(results.cut(row))] if row else ["", ""]


def ablation_table(results: ModeResults, task: str, without: str = "") -> Table:
    """Every set of heads on one task, under the intact model and the floors."""
    first, *others = [m for m in results.metrics(task) if m != without] or ["accuracy"]

    def line(label: str, task: str, heads: str, k: int) -> list[str]:
        rest = (estimate(results.get(task, heads, k, metric), metric) for metric in others)
        return [label, str(k), *with_cut(results, results.get(task, heads, k, first)), *rest]

    rows, (base, options) = [line("intact", task, INTACT, 0)], parse_task(task)
    for label, control in (("intact, literal", LITERAL), ("intact, no needle", NO_NEEDLE)):
        if base == PROBES and results.intact(control + options):
            rows.append(line(label, control + options, INTACT, 0))
    if (chance := results.chance(task)) is not None:
        rows.append(["chance", "", number(chance), "", *[""] * len(others)])
    rankings, intact = results.rankings(task), results.intact(task, first)
    rows += [line(heads, task, heads, k) for heads in rankings for k in results.ks(task, heads)]
    setting = [words.mode_name(results.mode)] if rankings else []
    setting += [words.count(intact.n, "trial")] if intact else []
    title = f"Ablation on {words.task_name(task)} ({'; '.join([*setting, '95% intervals'])})"
    header = ["heads", "k", words.metric_name(first), CUT, *map(words.metric_name, others)]
    return Table(title, header, rows)
