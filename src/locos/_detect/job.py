"""The detect job, for ``locos detect`` and ``locos.detect``: score every head, and save a run.

One detection goes through these steps:

1. ``read_request`` turns the options into detectors (detector_list.py) and probes.
2. ``_start_run`` checks them against the model, and creates or resumes the run.
3. ``rank_heads`` (ranking.py) has each trial answered and scored (scoring.py, with the formulas
   of ``locos._detectors``), and averages the scores.
4. ``_rank_and_save`` writes the results.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from locos._data.files import Rows, read_probes
from locos._detect.detector_list import DetectorList
from locos._detect.mask_learning import SEEDS, TRIALS_A_STEP, step_count
from locos._detect.ranking import (
    CHECK_EVERY,
    CONTROL_TRIALS,
    Detected,
    circuit_probes,
    pilot_probes,
    rank_heads,
)
from locos._detect.scoring import Scorer
from locos._detectors import DETECTORS, Detector
from locos._detectors.fitted import Joint, round_sizes
from locos._errors import InputError, warn
from locos._names import CIRCUIT, PROBES
from locos._options import BUILTIN, DetectSettings, Options, takes_options
from locos._presets import is_file, preset_named
from locos._report.terminal import update_report
from locos._run import migrate, provenance
from locos._run.dry_run import Plan, Planner
from locos._run.folder import DamagedRunError, Run
from locos._run.runner import Runner
from locos._run.scores import Scores
from locos._run.sources import ProbeSource, further_sets, read_source
from locos._run.workspace import Workspace, in_memory
from locos._text.encoding import Encoder

DetectorLike = str | Detector | Callable[[Any], Any]
# A forward and backward pass over about 30 positions costs as much as this many decoding steps.
_GRADIENT_STEPS = 60


@takes_options(
    DetectSettings.options(without="needles,depths,names,ablation_lengths,ablation_needles")
)
def detect(
    model: Any,
    tokenizer: Any,
    probes: str | os.PathLike[str] | Iterable[Mapping[str, Any]] = BUILTIN,
    detectors: DetectorLike | Sequence[DetectorLike] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Scores:
    """Score every head. Returns the first detector's scores; ``scores["wu"]`` gives another's.

    ``probes`` is what ``--probes`` takes, or rows as in a probe file. A detector is a name, a
    function from a view of one layer to a score for each head, or a ``Detector``. The options are
    those of ``locos detect``, but ``holdout`` defaults to 0 unless the probes are built in.
    ``out`` is a run folder to create, resume or add to, as the command's ``-o`` is.
    """
    options["detectors"] = detectors
    with in_memory(model, tokenizer, progress, out, "locos.detect") as space:
        asked, source = python_request(space.found, probes, options)
        run_detection(space, asked, source)
        if space.folder:
            update_report(space.run)
    for warning in space.run.detection.warnings:
        warn(warning)
    found = space.run.detection.detectors
    return space.run.scores(next(name for name in (*asked.detectors, *found) if name in found))


def python_request(
    run: Run | None, probes: Any, options: Options
) -> tuple[DetectorList, ProbeSource]:
    rows = None if isinstance(probes, str | os.PathLike) else probes
    options = {**options, "probes": os.fspath(probes) if rows is None else "rows"}
    if options["probes"] != BUILTIN and options.get("holdout") is None:
        options["holdout"] = 0
    return read_request(run, options, rows=rows)


def read_request(
    run: Run | None,
    options: Options,
    preset_name: str | None = None,
    rows: Rows | None = None,
    *,
    on_gpu: bool = False,
) -> tuple[DetectorList, ProbeSource]:
    """The detectors and the probes that the options ask for. This needs no model."""
    preset = replace(preset_named(preset_name), long_contexts=on_gpu)
    if run and not run.is_only_compressed:
        # A run goes on as it began, on any device and with any release.
        begun = run.settings
        preset = replace(preset, scope=begun.sweep_scope, long_contexts=begun.long_contexts)
        if begun.ablation_needles is None:
            preset = replace(preset, short_length=None)
    detector_list = DetectorList.of(options.get("detectors"), options.get("lens"))
    # locos-joint prefills every probe again in each round, so only short ones get these unasked.
    if preset.shortens(options) and not (options.get("detectors") or options.get("thinking")):
        detector_list = detector_list.with_fitted()
    options = {**options, "detectors": list(detector_list.detectors)}
    added: tuple[int, ...] = ()
    if run and run.manifest.detection:
        added = run.settings.added_lengths
        if (asked := options.get("ablation_lengths")) and not is_file(run.settings.probes):
            # The run keeps its held-out probes, and gains those of any new length.
            added += DetectSettings.of(ablation_lengths=asked).ablation_lengths
            options["ablation_lengths"] = run.settings.ablation_lengths
    settings = preset.detection(options)
    source = read_source(settings, None if rows is None else read_probes(rows, settings.reading))
    detector_list.require_suitable_probes(settings, source.rows)
    source = source.with_lengths(added) if added and not source.rows else source
    return detector_list, source.changed(**migrate.probe_rules(run.manifest)) if run else source


def run_detection(
    space: Workspace,
    detector_list: DetectorList,
    source: ProbeSource,
    check_probes: Callable[[ProbeSource], None] = lambda _: None,
    check_rankings: Callable[[list[str]], None] = lambda _: None,
) -> Plan | None:
    """Start or resume a detection. A dry run returns its estimated cost instead.

    A study passes the two checks, to refuse a faulty ablation before the first trial is run.
    """
    if space.read_only:
        planner = Planner(space, thinks=source.settings.thinking)
        price_detection(planner, detector_list, source)
        return planner.plan()
    detector_list, extra_sets = _start_run(
        space, detector_list, source, check_probes, check_rankings
    )
    _check_old_run(space)
    detected = _rank_and_save(space, detector_list, extra_sets)
    space.save_results()
    # To a comparison, a model that fails every trial is a result like any other.
    if detector_list.references is None:
        detected.require_scores()
    return None


def _start_run(
    space: Workspace,
    detector_list: DetectorList,
    source: ProbeSource,
    check_probes: Callable[[ProbeSource], None],
    check_rankings: Callable[[list[str]], None],
) -> tuple[DetectorList, list[ProbeSource]]:
    """Validate the request, create the run if it is new, and set ``space.source``.

    Returns the run's detectors and its extra probe sets.
    """
    # First the checks that need only the tokenizer, since loading the model is slow.
    encoder = space.encoder(thinks=source.settings.thinking)
    source = source.fitted(encoder)
    if space.found is not None:
        source = source.changed(**dict(provenance.continuing(space.run, source)))
        # A run keeps its pilot's choice, even if the replies would now be graded differently.
        source = source.after(space.run.pilot) if space.run.manifest.detection else source
        detector_list = detector_list.for_run(source.settings, space.run.manifest.own_detectors)
    extra_sets = _extra_sets(source, encoder)
    check_probes(source)

    engine = space.load_engine()
    if dropped := detector_list.to_drop(
        engine, space.run.settings.detectors if space.found else ()
    ):
        kept = (name for name in source.settings.detectors if name not in dropped)
        source = source.changed(detectors=tuple(kept))
        detector_list = detector_list.for_run(source.settings, {})
    detector_list.require_suitable_model(engine)
    suffixes = ["", *(f"@{extra.name}" for extra in extra_sets)]
    check_rankings([name + suffix for suffix in suffixes for name in source.settings.detectors])

    model_info = space.identify_model()
    if space.found is None:
        space.begin_run(source)
    run = space.run
    provenance.require_same_sets(run, extra_sets)
    if (lens_hash := run.manifest.lens_hash) is not None:
        provenance.require_same(run, {"--lens": lens_hash}, {"--lens": detector_list.lens_hash})
    space.source = source.after(run.pilot)
    run.manifest.model = model_info
    if source.rows and space.writes:
        run.save_probes(source.rows)
    return detector_list, extra_sets


def _extra_sets(source: ProbeSource, encoder: Encoder) -> list[ProbeSource]:
    return [extra.fitted(encoder) for extra in further_sets(source)]


def _rank_and_save(
    space: Workspace, detector_list: DetectorList, extra_sets: Sequence[ProbeSource]
) -> Detected:
    """If the scores differ from the stored ones, the results built on those are moved aside."""
    run, source, tables = space.run, space.source, space.tables
    earlier = run.manifest.detection
    min_trials = earlier.trials if earlier else 0
    detected = rank_heads(space.load_runner(), detector_list, source, extra_sets, min_trials)
    summary = detected.summary
    # A compression study in a run with no detection depends on no detector.
    keeps_results = run.is_only_compressed or _matches_stored_scores(space, detected)
    space.ranks.wait()

    if earlier:
        summary.descriptions = earlier.descriptions | summary.descriptions
        unscored = [name for name in earlier.detectors if name not in summary.detectors]
        if keeps_results:
            summary.detectors += unscored
        else:
            _warn_of_changed_scores(earlier.trials, summary.trials, unscored)
            if space.writes:
                # A killed process may have left the files out of date, and the journal's copy of
                # the tables is about to be cleared.
                tables.write_files(run)
                run.set_aside(f"{earlier.trials}-trials")
    if not keeps_results:
        tables.clear()

    if space.writes:
        # Only now, so that run.json describes the results beside it, even after an interruption.
        manifest = run.manifest
        manifest.settings = provenance.recorded(source.settings)
        manifest.pilot = list(detected.source.pilot)
        manifest.lens_hash = detector_list.lens_hash
        manifest.own_detectors = dict(detector_list.own)
        if not keeps_results:
            run.retract_detection()
        run.save_trials(detected.records)
        for name, records in detected.extra_records.items():
            run.save_trials(records, name)
        for scores, by_trial in detected.scores.values():
            run.save_scores(scores, by_trial)
        run.save_failed_scores(detected.failed_scores)
        manifest.detection, manifest.only_compress = summary, False
    space.source = detected.source
    return detected


def _matches_stored_scores(space: Workspace, detected: Detected) -> bool:
    run, now = space.run, detected.summary
    if (earlier := run.manifest.detection) is None or earlier.trials != now.trials:
        return False
    if any(now.other_sets.get(name) != then for name, then in earlier.other_sets.items()):
        return False
    for name in set(earlier.detectors) & set(now.detectors):
        with suppress(DamagedRunError):
            new, stored = detected.scores[name][0], run.scores(name)
            if not provenance.agree(new.values, stored.values, space.load_engine()):
                return False
    return True


def _warn_of_changed_scores(earlier_trials: int, trials: int, unscored: Sequence[str]) -> None:
    if trials == earlier_trials:
        warn(
            "The scores differ from the stored ones, as a detector or the tokens of some prompts "
            f"have changed. Results based on the old ones move to superseded/{trials}-trials."
        )
    if unscored:
        warn(
            f"{', '.join(unscored)} has no scores on these trials. To bring back a detector of "
            "your own, name it in --detectors again."
        )


# Stored runs, which later jobs reopen.


def restore_detection(space: Workspace) -> None:
    """If a result file of detection is lost or damaged, write it again from the journal."""
    run = space.run
    if run.manifest.detection is None:
        return
    _check_old_run(space)
    try:
        # Reading a file is the test of whether it is intact.
        _ = run.trials(), run.other_records
        for name in run.detection.detectors:
            run.scores(name)
            run.trial_scores(name)
    except DamagedRunError:
        space.ranks.wait()
        detector_list = DetectorList({}).for_run(run.settings, run.manifest.own_detectors)
        encoder = space.encoder(thinks=run.settings.thinking)
        _rank_and_save(space, detector_list, _extra_sets(space.source, encoder))
        space.save_manifest()
    else:
        space.ranks.wait()


def add_lengths(space: Workspace, lengths: Sequence[int]) -> None:
    """Give the run held-out probes of further lengths. It is saved with the next results."""
    source = space.source.with_lengths(lengths)
    source.held_out(space.encoder(thinks=source.settings.thinking), 1)  # Raises if one cannot fit.
    space.source = source
    space.run.manifest.settings["added_lengths"] = list(source.settings.added_lengths)


def _check_old_run(space: Workspace) -> None:
    if migrate.is_old(space.run.manifest):
        check_stored_scores(space.run, space.load_runner(), space.source)


def check_stored_scores(run: Run, runner: Runner, source: ProbeSource) -> None:
    """Rescore one stored trial. An old run's hashes would miss a change in the model's config."""
    settings, detection = source.settings, run.manifest.detection
    built_in = (DETECTORS[name] for name in settings.detectors if name in DETECTORS)
    detector = next((each for each in built_in if each.readout == "raw"), None)
    if detector is None or not runner.journal.section(""):
        return
    if source.rows and not settings.forced:
        warn(migrate.OTHER_STOP)
    encoder, name = runner.encoder(thinks=settings.thinking), detector.name
    count = min(detection.trials if detection else source.trial_count, CHECK_EVERY)
    trials = encoder.encode_all(source.probes("detection", encoder, count))
    rules = runner.with_eos(source.rules(encoder))
    scorer = Scorer(runner, DetectorList({name: detector}), rules, settings.forced, paper_gate=True)
    keys = [scorer.key(trial.forcing if settings.forced else trial) for trial in trials]
    results = [scorer.stored.get(key) for key in keys]
    if detection and None in results:
        warn(migrate.OTHER_TOKENS)
    for trial, key, stored in zip(trials, keys, results, strict=True):
        if stored and stored.scores:
            # A scratch journal that has the stored reply but not its scores.
            again = replace(scorer, runner=Runner(runner.engine, runner.tokenizer, runner.limits))
            again.runner.journal.put(again.stored.records({key: replace(stored, scores={})}))
            new = again.score([trial])[0].scores.get(name, np.inf)
            if provenance.agree(new, stored.scores[name], runner.engine):
                return
            raise InputError(
                f"{run.path} holds another run.\n  model config: with the same weights, the model "
                "no longer gives the stored scores\nRestore its config, or choose another folder."
            )


# --dry-run.


def price_detection(
    planner: Planner, detector_list: DetectorList, source: ProbeSource, *, calibrates: bool = False
) -> ProbeSource:
    """Add detection's stages to the plan. Returns the probes, fitted to the model's context."""
    encoder, settings = planner.encoder, source.settings
    is_too_long = max(settings.ablation_lengths, default=0) > (encoder.limit or float("inf"))
    if is_too_long and not settings.fits_ablation_lengths:
        warn(
            f"The run itself will be refused: the model's context has {encoder.limit} tokens. "
            "Lower --ablation-lengths."
        )
        fitted = source.changed(ablation_lengths=()).fitted(encoder)
        source = fitted.changed(ablation_lengths=settings.ablation_lengths)
    else:
        source = source.fitted(encoder)
    _price_probe_set(planner, detector_list, source, "")
    for extra in _extra_sets(source, encoder):
        _price_probe_set(planner, detector_list, extra, f", {extra.name}")
    if calibrates or any(detector.ablation.needs_means for detector in detector_list.joint):
        planner.add("calibration", source.calibration(encoder), reply=1)
    return source


def _price_probe_set(
    planner: Planner, detector_list: DetectorList, source: ProbeSource, suffix: str
) -> None:
    """``suffix`` names an extra probe set in the labels, and is empty for the main one."""
    encoder, settings, heads = planner.encoder, source.settings, len(planner.cost.shape.heads)
    if designs := [design for levels in source.designs_to_try for design in levels]:
        pilot = pilot_probes(source, encoder, designs[-1])
        planner.add(f"pilot{suffix}, at most", pilot, len(designs))
    probes = source.probes("detection", encoder, source.trial_count)
    label = f"detection{suffix}, at most" if source.stops_early else f"detection{suffix}"
    reply = planner.reply_length(PROBES, source.rules(encoder))
    planner.add(label, probes, reply=1 if settings.forced else reply, keeps_prefixes=True)
    for name, detector in detector_list.detectors.items():
        if isinstance(detector, Joint):
            planner.add(name + suffix, probes, len(round_sizes(heads)), reply=_GRADIENT_STEPS)
        elif name == CIRCUIT:
            # Each masked trial's rows run forward and backward.
            runs = 1 + 2 * ceil(SEEDS * step_count(len(probes)) * TRIALS_A_STEP / len(probes))
            longer = circuit_probes(source, encoder, len(probes))
            readings = 2 if longer else 1  # Longer probes are answered first.
            planner.add(name + suffix, longer or probes, runs, reply=2, readings=readings)
        elif detector.readout == "total":
            planner.add(name + suffix, probes, prefills=0, reply=_GRADIENT_STEPS)
        if detector.cost is not None:
            # Its trials share no prefix, so the first one's price is multiplied by their number.
            passes = detector.cost(heads) * len(probes)
            stage = planner.add(name + suffix, probes[:1], prefills=passes)
            stage.trials, stage.prompt_tokens = len(probes), stage.prompt_tokens * len(probes)
    if not settings.forced and not suffix:
        planner.add("no-needle control", probes[:CONTROL_TRIALS], reply=reply)
        if unanswerable := source.unanswerable(probes[:CONTROL_TRIALS]):
            planner.add("unanswerable control", unanswerable, reply=reply)
