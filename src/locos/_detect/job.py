"""The detect job, for ``locos detect`` and ``locos.detect``: score every head, and save a run."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from locos._data.files import Rows, read_probes
from locos._detect import ranking
from locos._detect.detector_list import DetectorList
from locos._detect.ranking import CONTROL_TRIALS, ROUND, Detected, pilot_probes
from locos._detect.scoring import Scorer
from locos._detectors import DETECTORS, Detector
from locos._detectors.joint import Joint, round_sizes
from locos._errors import InputError, warn
from locos._options import BUILTIN, DetectSettings, Options, takes_options
from locos._presets import preset_named
from locos._run import migrate, provenance
from locos._run.folder import DamagedRunError, Run
from locos._run.provenance import agree, require_same
from locos._run.runner import Runner
from locos._run.scores import Scores
from locos._run.sources import ProbeSource, fit_further, further_sets, read_source
from locos._run.workspace import (
    GUESSED_LONG_REPLY,
    GUESSED_SHORT_REPLY,
    Plan,
    Planner,
    Workspace,
    in_memory,
)

DetectorLike = str | Detector | Callable[[Any], Any]


@takes_options(
    DetectSettings.options(without="needles,depths,names,ablation_lengths,ablation_needles")
)
def detect(
    model: Any,
    tokenizer: Any,
    probes: str | os.PathLike[str] | Iterable[Mapping[str, Any]] = BUILTIN,
    detectors: DetectorLike | Sequence[DetectorLike] | None = None,
    *,
    progress: bool = True,
    **options: Any,
) -> Scores:
    """Score every head. Returns the first detector's scores; ``scores["wu"]`` gives another's.

    ``probes`` is what ``--probes`` takes, or rows as in a probe file. A detector is a name, a
    function from a view to a score a head, or a ``Detector``. The options are those of
    ``locos detect``, except that only the built-in probes are held out without ``holdout``.
    """
    rows: Any = None if isinstance(probes, str | os.PathLike) else probes
    name = os.fspath(probes) if isinstance(probes, str | os.PathLike) else "rows"
    options |= {"probes": name, "detectors": detectors}
    if name != BUILTIN and options.get("holdout") is None:
        options["holdout"] = 0
    with in_memory(model, tokenizer, progress) as space:
        run_detection(space, *read_request(space.found, options, rows=rows))
    for warning in space.run.detection.warnings:
        warn(warning)
    return space.run.scores(space.run.detection.detectors[0])


def read_request(
    run: Run | None, options: Options, preset_name: str | None = None, rows: Rows | None = None
) -> tuple[DetectorList, ProbeSource]:
    """The detectors and the probes that the options ask for. This needs no model."""
    preset = preset_named(preset_name)
    if run and run.settings.ablation_needles is None and not run.is_only_compressed:
        # It was begun on probes of full length, and goes on with them.
        preset = replace(preset, short_length=None)
    detector_list = DetectorList.of(options.get("detectors"), options.get("lens"))
    # locos-joint reads the probes again in each round, so it comes unasked only on short ones.
    if preset.shortens(options) and not (options.get("detectors") or options.get("thinking")):
        detector_list = detector_list.offering_joint()
    settings = preset.detection({**options, "detectors": list(detector_list.detectors)})
    source = read_source(settings, None if rows is None else read_probes(rows, settings.reading))
    detector_list.require_suited(settings, source.rows)
    return detector_list, source.changed(**migrate.probe_rules(run.manifest)) if run else source


def run_detection(
    space: Workspace,
    detector_list: DetectorList,
    source: ProbeSource,
    check_probes: Callable[[ProbeSource], None] = lambda _: None,
    check_rankings: Callable[[list[str]], None] = lambda _: None,
) -> Plan | None:
    """Start a run, or resume one.

    A study passes the two checks, to refuse a faulty ablation before the first trial is run.
    """
    if space.read_only:
        planner = Planner(space, thinks=source.settings.thinking)
        price_detection(planner, detector_list, source)
        return planner.plan()
    begun = _begin(space, detector_list, source, check_probes, check_rankings)
    _check_old_run(space)
    found = _detect_and_save(space, *begun)
    space.save_results()
    found.require_scores()
    return None


def _begin(
    space: Workspace,
    detector_list: DetectorList,
    source: ProbeSource,
    check_probes: Callable[[ProbeSource], None],
    check_rankings: Callable[[list[str]], None],
) -> tuple[DetectorList, ProbeSource, list[ProbeSource]]:
    """Refuse all that can be refused, the cheap first; then start the run, or join it."""
    encoder = space.encoder(thinks=source.settings.thinking)
    source = source.fitted(encoder)
    if space.found is not None:
        source = source.changed(**dict(provenance.continuing(space.run, source)))
        # A run keeps its pilot's choice, even if the replies would be graded otherwise.
        source = source.after(space.run.pilot) if space.run.manifest.detection else source
        detector_list = detector_list.with_stored(source.settings, space.run.manifest.own_detectors)
    further = [fit_further(other, encoder) for other in further_sets(source)]
    check_probes(source)

    engine = space.load_engine()
    if spared := detector_list.spared(engine, space.run.settings.detectors if space.found else ()):
        source = source.changed(
            detectors=tuple(d for d in source.settings.detectors if d != spared)
        )
        detector_list = detector_list.with_stored(source.settings, {})
    detector_list.require_fit(engine)
    sets = ["", *(f"@{other.name}" for other in further)]
    check_rankings([name + at for at in sets for name in source.settings.detectors])

    info = space.identify_model()
    if space.found is None:
        space.begin_run(source)
    run = space.run
    provenance.require_same_sets(run, further)
    if run.manifest.lens_hash is not None:
        require_same(run, {"--lens": run.manifest.lens_hash}, {"--lens": detector_list.lens_hash})
    space.source = source = source.after(run.pilot)
    run.manifest.model = info
    if source.rows and space.writes:
        run.save_probes(source.rows)
    return detector_list, source, further


def _detect_and_save(
    space: Workspace,
    detector_list: DetectorList,
    source: ProbeSource,
    further: Sequence[ProbeSource],
) -> Detected:
    run, earlier, tables = space.run, space.run.manifest.detection, space.tables
    at_least = earlier.trials if earlier else 0
    found = ranking.detect(space.load_runner(), detector_list, source, further, at_least)
    # A compression study that came first rests on no detector.
    stands = run.is_only_compressed or _stands(space, found)
    space.ranks.wait()
    lost = [d for d in earlier.detectors if d not in found.detection.detectors] if earlier else []
    if stands:
        found.detection.detectors += lost
    elif earlier:
        _warn_of_retraction(found, earlier.trials, lost)
    if earlier:
        found.detection.descriptions = earlier.descriptions | found.detection.descriptions
        if not stands and space.writes:
            # The journal is about to forget them, and a kill may have left their files behind it.
            tables.write_files(run)
            run.set_aside(f"{earlier.trials}-trials")
    if not stands:
        tables.clear()
    if space.writes:
        # Only now, so that run.json describes the results beside it, also after an interruption.
        manifest = run.manifest
        manifest.settings, manifest.pilot = provenance.recorded(source.settings), found.pilot
        manifest.lens_hash, manifest.own_detectors = (
            detector_list.lens_hash,
            dict(detector_list.own),
        )
        if not stands:
            run.retract_detection()
        run.save_trials(found.records)
        for name, records in found.other_records.items():
            run.save_trials(records, name)
        for scores, by_trial in found.found.values():
            run.save_scores(scores, by_trial)
        manifest.detection, manifest.only_compress = found.detection, False
    space.source = source.after(found.pilot)
    return found


def restore_detection(space: Workspace) -> None:
    """If a result file of detection is lost or damaged, write it again from the journal."""
    run = space.run
    if run.manifest.detection is None:
        return
    _check_old_run(space)
    try:
        _ = run.trials(), run.other_records
        for name in run.detection.detectors:
            run.scores(name)
            run.trial_scores(name)
    except DamagedRunError:
        space.ranks.wait()
        detector_list = DetectorList({}).with_stored(run.settings, run.manifest.own_detectors)
        encoder = space.encoder(thinks=run.settings.thinking)
        further = [fit_further(other, encoder) for other in further_sets(space.source)]
        _detect_and_save(space, detector_list, space.source, further)
        space.save_manifest()
    else:
        space.ranks.wait()


def _stands(space: Workspace, found: Detected) -> bool:
    """Whether the earlier scores are all still these, and so what was built on them holds."""
    run, now = space.run, found.detection
    if (earlier := run.manifest.detection) is None or earlier.trials != now.trials:
        return False
    if any(now.other_sets.get(name) != then for name, then in earlier.other_sets.items()):
        return False
    for name in set(earlier.detectors) & set(now.detectors):
        with suppress(DamagedRunError):
            new, stored = found.found[name][0], run.scores(name)
            if not provenance.agree(new.values, stored.values, space.load_engine()):
                return False
    return True


def _warn_of_retraction(found: Detected, trials: int, lost: Sequence[str]) -> None:
    if found.detection.trials == trials:
        warn(
            "The scores differ from the stored ones, as a detector or the tokens of some prompts "
            f"have changed. What rested on the old ones moves to superseded/{trials}-trials."
        )
    if lost:
        warn(
            f"{', '.join(lost)} has no scores on these trials. To bring back a detector of your "
            "own, name it in --detectors again."
        )


# Some 30 positions, forward and backward, cost as much as this many decoding steps.
_GRADIENT_STEPS = 60


def price_detection(
    planner: Planner, detector_list: DetectorList, source: ProbeSource, *, calibrates: bool = False
) -> ProbeSource:
    """Returns the probes, as they will be fitted to the model's context."""
    encoder, settings = planner.encoder, source.settings
    if max(settings.ablation_lengths, default=0) > (encoder.limit or float("inf")):
        warn(
            f"The run itself will be refused: the model's context has {encoder.limit} tokens. "
            "Lower --ablation-lengths."
        )
    fitted = source.changed(ablation_lengths=()).fitted(encoder)
    source = fitted.changed(ablation_lengths=settings.ablation_lengths)
    _price_probe_set(planner, detector_list, source, "")
    for other in further_sets(source):
        _price_probe_set(planner, detector_list, fit_further(other, encoder), f", {other.name}")
    if calibrates or any(detector.ablation.needs_means for detector in detector_list.joint):
        planner.add("calibration", source.calibration(encoder), reply=1)
    return source


def _price_probe_set(
    planner: Planner, detector_list: DetectorList, source: ProbeSource, suffix: str
) -> None:
    encoder, settings, heads = planner.encoder, source.settings, len(planner.cost.shape.heads)
    if designs := [design for own in source.designs_to_try for design in own]:
        tried = pilot_probes(source, encoder, designs[-1])
        planner.add(f"pilot{suffix}, at most", tried, len(designs))
    probes = source.probes("detection", encoder, source.trial_count)
    name = "detection" + suffix + ", at most" * source.stops_early
    reply = GUESSED_LONG_REPLY if settings.thinking else GUESSED_SHORT_REPLY
    planner.add(name, probes, reply=1 if settings.forced else reply, keeps_prefixes=True)
    for name, detector in detector_list.detectors.items():
        if isinstance(detector, Joint):
            planner.add(name + suffix, probes, len(round_sizes(heads)), reply=_GRADIENT_STEPS)
        elif detector.readout == "total":
            planner.add(name + suffix, probes, prefills=0, reply=_GRADIENT_STEPS)
        if detector.cost is not None:
            # It shares nothing between trials, so the first is priced for all.
            passes = detector.cost(heads) * len(probes)
            stage = planner.add(name + suffix, probes[:1], prefills=passes)
            stage.trials, stage.prompt_tokens = len(probes), stage.prompt_tokens * len(probes)
    if not settings.forced and not suffix:
        planner.add("no-needle control", probes[:CONTROL_TRIALS], reply=reply)


def _check_old_run(space: Workspace) -> None:
    if migrate.is_old(space.run.manifest):
        check_stored_scores(space.run, space.load_runner(), space.source)


def check_stored_scores(run: Run, runner: Runner, source: ProbeSource) -> None:
    """Score one stored trial again, for a run whose hashes do not cover all of its model."""
    settings, detection = source.settings, run.manifest.detection
    plain = [
        DETECTORS[d] for d in settings.detectors if d in DETECTORS and DETECTORS[d].readout == "raw"
    ]
    if not plain or not runner.journal.section(""):
        return
    if source.rows and not settings.forced:
        warn(migrate.OTHER_STOP)
    encoder, name = runner.encoder(thinks=settings.thinking), plain[0].name
    trials = encoder.encode_all(
        source.probes(
            "detection", encoder, min(detection.trials if detection else source.trial_count, ROUND)
        )
    )
    rules = runner.with_eos(source.rules(encoder))
    scorer = Scorer(runner, DetectorList({name: plain[0]}), rules, settings.forced, paper_gate=True)
    stored = [scorer.stored.get(scorer.key(t.forcing if settings.forced else t)) for t in trials]
    if detection and None in stored:
        warn(migrate.OTHER_TOKENS)
    scored = ((t, then) for t, then in zip(trials, stored, strict=True) if then and then.scores)
    for trial, then in islice(scored, 1):
        # The stored reply, read again by the model as it is now.
        again = replace(scorer, runner=Runner(runner.engine, runner.tokenizer, runner.limits))
        key = scorer.key(trial.forcing if settings.forced else trial)
        again.runner.journal.put(again.stored.records({key: replace(then, scores={})}))
        (now,) = again.score([trial])
        if not agree(now.scores.get(name, np.inf), then.scores[name], runner.engine):
            raise InputError(
                f"{run.path} holds another run.\n  model config: with the same weights, the model "
                "no longer gives the stored scores\nRestore its config, or choose another folder."
            )
