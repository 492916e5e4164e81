"""What is stored of each detection trial: its reply, and each detector that was tried on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from locos._run.work import Work, content_key


@dataclass
class Scored:
    output: str
    # Why the trial fails the gate; None if it passes.
    reason: str | None
    answer_steps: int = 0
    # A score for each head, from each detector that counts this trial.
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    # All that the model generated, so that a detector added later reads the same reply.
    tokens: list[int] = field(default_factory=list)
    # The detectors that were tried, and do not count this trial.
    declined: set[str] = field(default_factory=set)


class Ledger:
    """``labels`` gives each detector of interest the name that its scores are stored under."""

    def __init__(self, work: Work, labels: Mapping[str, str]) -> None:
        self._work, self._labels = work, labels
        self._files: dict[str, dict[str, np.ndarray]] = {}

    def get(self, key: str) -> Scored | None:
        """Scores whose file is lost are left out, as if their detector had not been tried."""
        if (record := self._work.get(key)) is None:
            return None
        output, reason, answer_steps, tokens, files = record
        result = Scored(output, reason, answer_steps, tokens=tokens)
        for name, label in self._labels.items():
            if label not in files:
                continue
            if files[label] is None:
                result.declined.add(name)
            elif (scores := self._arrays(files[label]).get(f"{key}/{label}")) is not None:
                result.scores[name] = scores
        return result

    def add(self, results: Mapping[str, Scored]) -> None:
        """Store these scores beside those that the trials already have."""
        arrays = {
            f"{key}/{self._labels[name]}": scores
            for key, result in results.items()
            for name, scores in result.scores.items()
        }
        file = content_key(sorted(arrays))
        if arrays:
            self._work.put_arrays(file, arrays)
            self._files[file] = arrays
        records = {}
        for key, result in results.items():
            files = dict((self._work.get(key) or [{}])[-1])
            files |= {self._labels[name]: file for name in result.scores}
            files |= {self._labels[name]: None for name in sorted(result.declined)}
            records[key] = [result.output, result.reason, result.answer_steps, result.tokens, files]
        self._work.put(records)

    def _arrays(self, file: str) -> dict[str, np.ndarray]:
        if file not in self._files and (arrays := self._work.get_arrays(file)):
            self._files[file] = arrays
        return self._files.get(file, {})
