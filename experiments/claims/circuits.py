"""What a run of locos-circuit puts in the page's tables, as (table, row, text)."""

from collections import Counter

import numpy as np

from locos._names import CIRCUIT, INTACT, NO_HEAD, PARAMETRIC, PROBES
from locos._report.formatting import estimate, signed
from locos._stats import resampled_means

JOINT = "locos-joint"
# The circuits of other runs, by the end of the run's name.
FILES = {"fitted": "fitted at 160 tokens", "standard": "as `standard` fits it"}


def circuit_cells(report):
    detection, heads = report.run.detection, len(report.run.manifest.model.shape.heads)
    roles = Counter(sender.role for sender in report.senders)
    yield "circuit", "detection trials passed", f"{detection.passed} of {detection.trials}"
    shared = round(detection.stability[CIRCUIT] * detection.stability_k)
    yield "circuit", "top heads that two seeds share", f"{shared} of {detection.stability_k}"
    counts = ", ".join(str(roles[role]) for role in ("writer", "feeder", "unclear"))
    yield "circuit", "writers, feeders and unclear among the top 5%", counts
    for task in report.kept.tasks:
        table = "enough" if task == PROBES else "enough elsewhere"
        for row, text in (
            sufficiency(report.kept, task, heads) if report.kept.rankings(task) else ()
        ):
            if row.startswith(tuple(FILES.values())):
                yield "other fits", row, text.partition(" ")[0]
            else:
                yield table, row, text


def sufficiency(results, task, heads):
    def cell(*kept):
        return f"{estimate(results.get(task, *kept))}; {results.get(task, *kept, 'kl').value:.2f}"

    yield "intact", estimate(results.intact(task))
    yield "no head", cell(NO_HEAD, 0)
    for k in results.ks(task, CIRCUIT):
        share, own = f"{k / heads:.0%}", (CIRCUIT, k)
        paired = results.paired(task, [own, (INTACT, 0)], "accuracy")
        part, whole = resampled_means(paired.values, paired.groups).T
        low, high = 100 * np.nanpercentile(part / whole, [2.5, 97.5])
        kept = paired.values[:, 0].mean() / paired.values[:, 1].mean()
        yield f"`{CIRCUIT}`, {share}", cell(*own)
        yield (
            f"**share of intact**, {share}",
            f"{kept:.0%} [{low:.0f}, {high:.0f}]",
        )
        for rival in results.rankings(task)[1:]:
            lead = signed(results.difference(task, own, (rival, k)))
            name = next((FILES[run] for run in FILES if f"-{run}/" in rival), f"`{rival}`")
            yield f"{name}, {share}", f"{cell(rival, k)}; {lead}"


def necessity(report):
    results = report.modes[0]
    for task, name in ((PROBES, "probes"), (PARAMETRIC, "parametric")):
        for k in results.ks(task, CIRCUIT):
            lead = signed(results.difference(task, (CIRCUIT, k), (JOINT, k)))
            yield "fitted", f"{name}, k = {k}", lead
