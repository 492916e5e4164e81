"""The runs of one report, each read once and given a name of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from locos._detectors import rankers
from locos._errors import InputError
from locos._report.ablation import Sweep, sweeps
from locos._report.words import printable
from locos._run.folder import Run
from locos._run.records import AblationOutput
from locos._scores import Scores


@dataclass(frozen=True)
class Subject:
    label: str
    run: Run

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return {name: self.run.scores(name) for name in rankers(self.run.detection.detectors)}

    @cached_property
    def outputs(self) -> list[AblationOutput]:
        return self.run.ablation_outputs()

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return sweeps(self.run.ablation(), self.outputs, self.run.manifest.seed)


def load(runs: Sequence[Run]) -> list[Subject]:
    if not runs:
        raise InputError("A report needs at least one run.")
    return [Subject(printable(label), run) for label, run in zip(_labels(runs), runs, strict=True)]


def _labels(runs: Sequence[Run]) -> list[str]:
    """The models' names, with whatever it takes to tell checkpoints and repeats apart."""
    models = [run.manifest.model for run in runs]
    names = [PurePath(model.name).name or model.name for model in models]
    if len(set(names)) == len(runs):
        return names
    for details in (
        [(model.revision or "")[:16] for model in models],
        [run.path.resolve().name for run in runs],
    ):
        labels = [f"{n} ({d})" if d else n for n, d in zip(names, details, strict=True)]
        if len(set(labels)) == len(runs):
            return labels
    return [f"{name} (run {number})" for number, name in enumerate(names, 1)]
