"""python -m experiments.claims FOLDER

Run folders are too large for the repository, so cells.json keeps what each one gave. The runs in
FOLDER replace their own cells, and the others stay.
"""

import argparse
import json
from pathlib import Path

import jinja2

from experiments.claims.cells import all_cells

HERE = Path(__file__).parent
CELLS, PAGE = HERE / "cells.json", HERE.parents[1] / "docs/results.md"


def updated(cells, folder):
    for table, row, column, text in all_cells(folder):
        cells.setdefault(table, {}).setdefault(row, {})[column] = text
    return cells


def page(cells):
    def table(name, corner="", *, by_name=False):
        rows = cells[name]
        columns = [*dict.fromkeys(column for row in rows.values() for column in row)]
        lines = [[corner, *columns], ["---"] * (1 + len(columns))]
        for row in sorted(rows, key=lambda row: row[:3]) if by_name else rows:
            lines.append([row, *(rows[row].get(column, "not run") for column in columns)])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    text = (HERE / "page.md").read_text(encoding="utf-8")
    template = jinja2.Template(text, keep_trailing_newline=True)
    return template.render(table=table, cell=lambda name, row, column: cells[name][row][column])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where runs.sh was run")
    cells = updated(json.loads(CELLS.read_text(encoding="utf-8")), parser.parse_args().folder)
    CELLS.write_text(json.dumps(cells, indent=1) + "\n", encoding="utf-8")
    PAGE.write_text(page(cells), encoding="utf-8")


if __name__ == "__main__":
    main()
