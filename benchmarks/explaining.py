"""How often `explain` names the true needle, on a run's held-out built-in probes."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import get_args

from locos._cite.explain import run_explanation
from locos._data.builtin import Kind
from locos._model.loading import quieten
from locos._options import ExplainSettings
from locos._run.sources import read_source
from locos._run.workspace import workspace
from locos._stats import proportion_interval
from locos._text.replies import is_correct

TOP_HEADS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--trials", type=int, default=64)
    options = parser.parse_args()
    quieten()
    hits, groups, settings = (
        defaultdict(list),
        defaultdict(list),
        ExplainSettings(max_new_tokens=16),
    )
    with workspace(options.run, {}, read_only=True) as space:
        encoder, kinds = space.encoder(thinks=False), {"kinds": get_args(Kind), "level": "easy"}
        source = read_source(space.run.settings.model_copy(update=kinds))
        for probe in source.probes("evaluation", encoder, options.trials):
            asked = space, settings, probe.text, probe.question
            ours, theirs = (
                run_explanation(*asked, space.run.scores(name).top(TOP_HEADS))
                for name in ("locos", "attention")
            )
            named = ours.source, ours.source_by_attention, theirs.source_by_attention
            ((first, last),) = probe.evidence
            right = is_correct(ours.answer, probe)
            for row in ("all", probe.kind, *["answered rightly"] * right):
                hits[row].append([start < last and end > first for start, end in named])
                groups[row].append(probe.group)
    print("| probes | n | φ, LOCOS heads | attention, the same heads | attention, its own heads |")
    print("|---|--:|---|---|---|")
    for row, found in hits.items():
        columns = zip(*proportion_interval(found, groups[row]), strict=True)
        cells = [f"{mean:.0%} [{100 * low:.0f}, {100 * high:.0f}]" for mean, low, high in columns]
        print(f"| {row} | {len(found)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
