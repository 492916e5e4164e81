"""Every table of statistics that a run supports, as data for JSON and CSV."""

from collections.abc import Sequence
from typing import Any

from locos._report.appendix import ANSWER_PHI, agreement, non_literal_share
from locos._report.comparisons import comparisons
from locos._report.published import beside_published
from locos._report.subjects import Subject
from locos._report.tables import Analysis
from locos._run.records import TrialRecord


def of_detectors(subject: Subject, trials: Sequence[TrialRecord] | None = None) -> list[Analysis]:
    if trials is None:
        trials = subject.run.trials() if ANSWER_PHI in subject.run.detection.detectors else []
    return list(filter(None, [agreement(subject), non_literal_share(subject, trials)]))


def rows_by_name(subject: Subject) -> dict[str, list[dict[str, Any]]]:
    every = of_detectors(subject)
    for sweep in subject.sweeps:
        every += filter(None, [*comparisons(sweep), beside_published(subject.run.manifest, sweep)])
    rows: dict[str, list[dict[str, Any]]] = {}
    for analysis in every:
        rows.setdefault(analysis.name, []).extend(analysis.rows)
    return rows
