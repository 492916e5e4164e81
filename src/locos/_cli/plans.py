"""What --dry-run prints."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from locos._experiments.task_sources import Sweep
    from locos._model.loading import Source
    from locos._settings import DetectSettings


def print_plan(
    source: "Source", settings: "DetectSettings", sweeps: Sequence["Sweep"], as_json: bool
) -> None:
    from locos._experiments.planning import plan
    from locos._report.words import printable

    found = plan(source, settings, sweeps)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    width = max(len(stage.name) for stage in found.stages) + 1

    def line(name: str, trials: str, runs: str, prompt: str, computed: str, time: object) -> None:
        sizes = f"{trials:>8}{runs:>6}{prompt:>16}{computed:>14}"
        print(printable(f"{name:<{width}}{sizes}{time!s:>19}"))

    line("stage", "trials", "runs", "prompt tokens", "computed", "time")
    for stage in found.stages:
        counts = stage.trials, stage.runs, stage.prompt_tokens, stage.computed_tokens
        trials, runs, prompt, computed = (f"{count:,}" for count in counts)
        line(stage.name, trials, runs, prompt, computed, timedelta(seconds=round(stage.seconds)))
    total = timedelta(seconds=round(sum(stage.seconds for stage in found.stages)))
    weights, cache = found.weight_bytes / 2**30, found.cache_bytes / 2**30
    print(f"Memory: {weights:.2f} GiB of weights and {cache:.2f} GiB of KV cache.")
    print(f"Estimated time: {total}, downloads aside.")
