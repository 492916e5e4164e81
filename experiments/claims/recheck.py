"""python -m experiments.claims.recheck RUN

Answers some rows of the SmolLM3-3B tables again, without the intact model and its controls.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from locos._ablate.job import read_tasks
from locos._ablate.stage import AblationStage
from locos._options import AblateSettings
from locos._run.records import NOTHING_ABLATED, is_cut
from locos._run.workspace import workspace

FILE = "recheck.json"
ROWS = (
    {"tasks": "cities,arithmetic", "k": 10, "trials": 60, "max_new_tokens": 128},
    # Over half an hour of one core.
    {"tasks": "probes", "k": 20, "trials": 100, "max_new_tokens": 512},
)


def main(run, rows=ROWS):
    found = {}
    with workspace(run, {}, model_of_run=True) as space:
        for options in rows:
            settings = AblateSettings.of(heads="locos", **options)
            (tasks,) = read_tasks(space, [settings], space.run.settings, given_options=())
            for each in AblationStage(space, tasks).measurements:
                ablated = {c: sets for c, sets in each.conditions.items() if c != NOTHING_ABLATED}
                for point in replace(each, conditions=ablated).run(space.load_runner(), 0).values():
                    right = sum(output.correct for output in point.outputs)
                    cut = sum(is_cut(output.ending) for output in point.outputs)
                    text = f"{right / len(point.outputs):.0%}, {cut} cut"
                    found[each.workload.name] = text.removesuffix(", 0 cut")
                    (run / FILE).write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
