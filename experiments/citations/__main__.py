"""python -m experiments.citations TABLE... --data DIR"""

import argparse
import math
from pathlib import Path

from experiments import citations
from experiments.citations.bench import Bench
from experiments.citations.cases import summedits
from experiments.citations.cost import cost_table
from experiments.citations.deletion import deletion_table
from experiments.citations.sources import probes_table
from experiments.citations.support import citation_table, ragtruth_table, support_table
from locos._model.loading import quieten
from locos._options import CiteSettings

TABLES = {
    "deletion": deletion_table,
    "quotes": citation_table,
    "ragtruth": ragtruth_table,
    "summedits": lambda bench: support_table(bench, summedits(bench)),
    "probes": probes_table,
    "cost": cost_table,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=citations.__doc__)
    add = parser.add_argument
    add("tables", nargs="+", choices=TABLES)
    add(
        "--data", type=Path, required=True, help="holds hotpotqa/, quotesum/, ragtruth/, summedits/"
    )
    add("--work", type=Path, default=Path("runs/citations"))
    add("--model", default="ibm-granite/granite-4.0-350m")
    add("--device")
    add("--half", choices=["first", "second"], default="second")
    add("--questions", type=int, help="of each table; for cost, the rounds")
    add("--seconds", type=float, default=math.inf, help="of new work on each table")
    add("--clean", type=float, default=1.0, help="the share of RAGTruth's unflagged replies")
    add("--checker", default=CiteSettings().checker)
    add("--retriever", default="intfloat/e5-small-v2", help="the dense rival in quotes")
    add("--paragraphs", type=int, default=4, help="of a HotpotQA row")
    add("--length", type=int, default=1000, help="of the prompt in cost")
    quieten()
    bench = Bench(parser.parse_args(arguments))
    for name in bench.options.tables:
        bench.spent = 0.0
        TABLES[name](bench)


if __name__ == "__main__":
    main()
