"""The same detectors on a further probe set, as in Wu/NIAH beside Wu/NoLiMa."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from locos._experiments.detection import Detected, detect
from locos._experiments.lab import Lab
from locos._experiments.material import Material
from locos._experiments.pilot import run_pilot
from locos._run.records import ProbeSet
from locos._trials.encoding import Encoder


def fitted(material: Material, limit: int | None) -> Material:
    """A preset's lengths for a further set stop at the model's context; the user's must fit."""
    settings = material.settings
    lengths = tuple(length for length in settings.also_lengths if length <= (limit or length))
    # It is never ablated on.
    changes = {"lengths": lengths or settings.lengths, "ablation_lengths": ()}
    return replace(material, settings=settings.model_copy(update=changes))


def require_all_fit(material: Material, others: Sequence[Material], encoder: Encoder) -> None:
    for each in (material, *(fitted(other, encoder.limit) for other in others)):
        each.require_fit(encoder)


def add_other_set(found: Detected, lab: Lab, asked: Material, lens: list[Tensor] | None) -> None:
    material, summary = fitted(asked, lab.reader.encoder.limit), found.summary
    lab = replace(lab, reader=replace(lab.reader, max_new_tokens=material.max_new_tokens))
    other = detect(lab, material, run_pilot(lab, material), lens, with_control=False)
    label, own = material.name, other.summary
    found.other_trials[label] = other.trials
    summary.other_sets[label] = ProbeSet(
        data_hash=material.hash, trials=own.trials, passed=own.passed
    )
    for detector, scores in other.scores.items():
        name = f"{detector}@{label}"
        found.scores[name] = replace(scores, detector=name, by_kind={})
        # Rows there stand for the trials of trials.jsonl, and it has none of those.
        found.trial_scores[name] = other.trial_scores[detector][:0]
        summary.detectors.append(name)
        if detector in own.stability:
            summary.stability[name] = own.stability[detector]
    notes = list(own.warnings)
    if not own.passed:
        notes.append(f"0 of {own.trials} trials passed, so it has no scores.")
    if material.settings.lengths != asked.settings.lengths:
        notes.append(f"Lengths stop at {max(material.settings.lengths)}, for the model's context.")
    summary.warnings += [f"On {label}: {note}" for note in notes]
