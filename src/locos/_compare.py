"""The compare job, for ``locos compare`` and ``locos.compare``: a changed model against a run.

The model gets a run of its own, on the first run's trials. ``Regression`` then reads the two.
Two finished runs need no torch, so the model's layers are imported late.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from locos._detectors import DETECTORS, is_fitted, main_of
from locos._errors import InputError, python_call
from locos._names import INTACT, PROBES
from locos._options import MAX_DROP, AblateSettings, CompareSettings
from locos._report.comparison import Comparison
from locos._report.regression import Regression
from locos._report.results import load_reports
from locos._run.folder import Run
from locos._run.scores import Scores

if TYPE_CHECKING:
    from locos._run.workspace import Workspace


def repeat_run(space: "Workspace", before: Run, detector: str | None = None) -> None:
    """Answer and score another run's trials. Only one detector runs, and no ablation."""
    from locos._ablate.stage import AblationStage
    from locos._ablate.workloads import History, TaskSet
    from locos._detect.detector_list import DetectorList
    from locos._detect.job import run_detection
    from locos._run.provenance import require_same
    from locos._run.sources import count_original, stored_source

    before.require_scores()
    if before.is_only_evaluated:
        raise InputError(f"locos.evaluate made {before.path}, so it has no detection to repeat.")
    detection, settings = before.detection, before.settings
    source = stored_source(before)
    require_same(before, {"data": before.manifest.data_hash}, {"data": source.hash})
    name = detector or main_of([*filter(_is_repeated, detection.detectors)]) or "locos"
    lens = settings.lens if DETECTORS[name].readout == "lens" else None
    source = source.changed(detectors=(name,), lens=lens, also=(), trials=detection.trials)
    encoder = space.encoder(thinks=settings.thinking)
    longest = max(*settings.lengths, *settings.first_held_out_lengths, *settings.added_lengths)
    if not source.rows and longest > (encoder.limit or longest):
        raise InputError(
            f"The run has prompts of {longest} tokens, and this model's context is {encoder.limit}."
        )
    source = source.fitted(encoder)
    _require_same_shape(before, space.identify_model().shape)
    if space.found is None:
        space.begin_run(source)
    run, growth = space.run, source.settings.lengths[0] - settings.lengths[0]
    run.manifest.extra_tokens = before.manifest.extra_tokens + growth
    if added := run.settings.added_lengths:
        source = source.with_lengths(added)
    if run.manifest.detection:
        own, designs = ([(p.kind, p.level) for p in r.pilot if p.chosen] for r in (run, before))
        require_same(run, {"kinds of probe": own}, {"kinds of probe": designs})
        source = source.changed(trials=max(detection.trials, run.detection.trials))
    else:
        # The model's own pilot might choose other probes.
        run.manifest.pilot = before.pilot
    references = {trial.id: trial.output for trial in before.trials() if trial.passed}
    run_detection(space, replace(DetectorList.of(name, lens), references=references), source)

    held_out = [o.id for o in before.ablation_outputs() if (o.task, o.heads) == (PROBES, INTACT)]
    if held_out:
        history, limit = History.of(space), before.manifest.reply_limits.get(PROBES)
        trials = max(count_original(held_out), history.trials.get(PROBES, 0))
        request = AblateSettings.of(heads="random", k=0, trials=trials, max_new_tokens=limit)
        stage = AblationStage(space, TaskSet(request, settings, history))
        stage.measurements = [m for m in stage.measurements if not m.workload.is_control]
        stage.run()
        space.save_results()


def _is_repeated(detector: str) -> bool:
    """A user's code is never imported on a run folder's say-so, and fitted scores do not pair."""
    return detector in DETECTORS and not is_fitted(detector)


def regression_between(before: Run, after: Run, max_drop: float) -> Regression:
    _require_same_shape(before, after.manifest.model.shape)
    first, second = load_reports([before, after])
    found = Regression(first, second, max_drop)
    if not found.pairs:
        raise InputError(
            f"{before.path} and {after.path} have no trial in common: their data, seeds, lengths "
            f"or kinds of probe differ. `locos compare {before.path} MODEL` runs the second model "
            "on the first's trials."
        )
    return found


def _require_same_shape(before: Run, shape: Any) -> None:
    if (own := before.manifest.model.shape).heads != shape.heads:
        raise InputError(
            f"Only models of one shape can be compared, not {own} and {shape}. Make a run of each, "
            "and see them side by side with `locos report`."
        )


def compare(
    a: Scores | str | os.PathLike[str],
    b: Any,
    k: int = 20,
    *,
    detector: str | None = None,
    tokenizer: Any = None,
    max_drop: float = MAX_DROP,
    progress: bool = True,
) -> Comparison:
    """How two rankings agree in their top ``k``, and whether retrieval is worse in b than in a.

    Each is a ``Scores`` or a run folder, and their models must have the same shape. With a
    ``tokenizer``, b is a model, which is run on a's trials. Without ``detector``, a folder is read
    for the other side's detector, or else as in ``load_scores``.
    """

    def scores(side: Any, default: str | None) -> Scores:
        if isinstance(side, Scores):
            return side[detector] if detector else side
        if not isinstance(side, str | os.PathLike | Run):
            raise InputError(
                "compare takes Scores, run folders, or a model with tokenizer=. A list of heads "
                "has no scores."
            )
        run = side if isinstance(side, Run) else Run.open(Path(side))
        if (
            default
            and run.detection.trials
            and not (run.detection.passed or run.detection.detectors)
        ):
            # No trial passed, which leaves no ranking but still a verdict.
            shape = run.manifest.model.shape
            zeros = np.zeros(len(shape.heads))
            return Scores(detector or default, shape, zeros, zeros, zeros, 0, _origin=run)
        return run.scores(detector or default or run.main_detector)

    with python_call():
        CompareSettings.of(max_drop=max_drop)
        first = scores(a, b.detector if isinstance(b, Scores) else None)
        if tokenizer is not None:
            from locos._run.workspace import in_memory

            if isinstance(b, str | os.PathLike | Scores) or first._origin is None:
                raise InputError("With tokenizer=, give a detection's scores and a loaded model.")
            if not _is_repeated(first.detector):
                raise InputError(f"{first.detector} is not run on a model. Choose a detector=.")
            with in_memory(b, tokenizer, progress) as space:
                repeat_run(space, first._origin, first.detector)
            b = space.run
        return Comparison.of(first, scores(b, first.detector), k, max_drop)
