"""What is stored of each detection trial: its reply, and each detector that was tried on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from locos._run.journal import Journal, content_key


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
    ending: str | None = None

    def tried(self, detector: str) -> bool:
        return detector in self.scores or detector in self.declined


class TrialStore:
    """``labels`` gives each detector of interest the name that its scores are stored under."""

    def __init__(self, journal: Journal, labels: Mapping[str, str]) -> None:
        self._journal, self._labels = journal, labels
        self._files: dict[str, dict[str, np.ndarray]] = {}

    def get(self, key: str) -> Scored | None:
        """Scores whose file is lost are left out, as if their detector had not been tried."""
        if (record := self._journal.get(key)) is None:
            return None
        output, reason, answer_steps, tokens, files, *more = record
        # Format 1 did not store why a reply ended.
        ending = more[0] if more else None
        result = Scored(output, reason, answer_steps, tokens=tokens, ending=ending)
        for name, label in self._labels.items():
            if label not in files:
                continue
            if files[label] is None:
                result.declined.add(name)
            elif (scores := self._arrays(files[label]).get(f"{key}/{label}")) is not None:
                result.scores[name] = scores
        return result

    def records(self, results: Mapping[str, Scored]) -> dict[str, list[object]]:
        """Store the scores, and give the journal's records of them and of those already there."""
        arrays = {
            f"{key}/{self._labels[name]}": scores
            for key, result in results.items()
            for name, scores in result.scores.items()
        }
        file = content_key(sorted(arrays))
        if arrays:
            self._journal.put_arrays(file, arrays)
            self._files[file] = arrays
        records: dict[str, list[object]] = {}
        for key, new in results.items():
            # Scores that were stored under another verdict go with it.
            earlier = self._journal.get(key)
            files = dict(earlier[4]) if earlier and earlier[1] == new.reason else {}
            files |= {self._labels[name]: file for name in new.scores}
            files |= {self._labels[name]: None for name in sorted(new.declined)}
            records[key] = [new.output, new.reason, new.answer_steps, new.tokens, files, new.ending]
        return records

    def _arrays(self, file: str) -> dict[str, np.ndarray]:
        if file not in self._files and (arrays := self._journal.get_arrays(file)):
            self._files[file] = arrays
        return self._files.get(file, {})
