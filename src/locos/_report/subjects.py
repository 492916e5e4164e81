"""The runs of one report, each read once and given a name of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from locos._detectors import DETECTORS, rankers
from locos._errors import InputError
from locos._names import parse_ranking
from locos._report import compression
from locos._report.results import ModeResults, by_mode
from locos._report.tables import Table
from locos._report.words import printable
from locos._run.dissociation import parametric_rows
from locos._run.folder import Run
from locos._run.records import TrialRecord
from locos._scores import Scores


@dataclass(frozen=True)
class Subject:
    label: str
    run: Run

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return {name: self.run.scores(name) for name in rankers(self.run.detection.detectors)}

    @property
    def top_k(self) -> int:
        """How many heads count as the top ones where rankings are compared."""
        return max(1, min(20, len(self.run.manifest.model.shape.heads) // 10))

    @cached_property
    def trials(self) -> list[TrialRecord]:
        return self.run.trials()

    @cached_property
    def modes(self) -> list[ModeResults]:
        run, seed = self.run, self.run.manifest.seed
        rows, outputs = run.ablation(), run.ablation_outputs()
        # A stored run may lack the pooled rows of a grader.
        stored = {row.task for row in rows}
        rows = rows + [row for row in parametric_rows(outputs, seed) if row.task not in stored]
        return by_mode(rows, outputs, seed)

    def best(self, detector: str, k: int) -> list[str]:
        """The top heads, without those that never scored and are there by a tie alone."""
        rows = self.scores[detector].to_table()[:k]
        return [f"{row['layer']}-{row['head']}" for row in rows if row["score"]]

    def describe(self, name: str) -> str:
        """What a detector or a control is, in a sentence. Empty for a file of heads."""
        method, other_set, followed = parse_ranking(name)
        known = {name: detector.description for name, detector in DETECTORS.items()}
        known |= self.run.detection.descriptions
        default = self.run.manifest.controls_follow or self.run.detection.main_detector
        followed = followed or default
        known |= {
            "random": "A control: heads drawn at random.",
            "layer-random": f"A control: random heads from the layers of the top {followed} heads.",
            "bottom": f"A control: the heads with the lowest {followed} scores.",
        }
        return f"{known.get(method, '')} {f'Scored on {other_set}.' if other_set else ''}".strip()

    @property
    def warnings(self) -> list[str]:
        return [*self.run.detection.warnings, *self.run.manifest.ablation_warnings]

    @cached_property
    def compression(self) -> list[Table]:
        run, study = self.run, self.run.manifest.compression
        return compression.tables(study, run.compression(), run.divergence()) if study else []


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
