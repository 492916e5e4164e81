"""The detect job, for ``locos detect`` and ``locos.detect``: score every head, and save a run."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from locos._detectors import Detector
from locos._errors import warn
from locos._experiments import detect as detection
from locos._experiments import provenance
from locos._experiments.detected import Detected
from locos._experiments.head_sets import RESERVED, HeadPlan
from locos._experiments.plan import Plan, Planner
from locos._experiments.roster import Roster
from locos._experiments.sources import ProbeSource, fit_further, further_sets, read_source
from locos._experiments.workloads import Sweep
from locos._experiments.workspace import Workspace, in_memory
from locos._export.reading import load_heads
from locos._heads import Head, Shape
from locos._model.edits import site_of
from locos._presets import preset_named
from locos._probes.files import Rows, probes_from_rows
from locos._run import migrate
from locos._run.claiming import require_same
from locos._run.folder import DamagedRunError, Run
from locos._scores import Scores
from locos._settings import BUILTIN, AblateSettings, DetectSettings, Options, takes_options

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
) -> tuple[Roster, ProbeSource]:
    """The detectors and the probes that the options ask for. This needs no model."""
    preset = preset_named(preset_name)
    if run and run.settings.ablation_needles is None and not run.is_only_compressed:
        # It was begun on probes of full length, and goes on with them.
        preset = replace(preset, short_length=None)
    roster = Roster.of(options.get("detectors"), options.get("lens"))
    # locos-joint reads the probes again in each round, so it comes unasked only on short ones.
    if preset.shortens(options) and not (options.get("detectors") or options.get("thinking")):
        roster = roster.offering_joint()
    settings = preset.detection({**options, "detectors": list(roster.detectors)})
    source = read_source(
        settings, None if rows is None else probes_from_rows(rows, settings.reading)
    )
    roster.require_suited(settings, source.rows)
    return roster, source.changed(**migrate.probe_rules(run.manifest)) if run else source


def run_detection(
    space: Workspace, roster: Roster, source: ProbeSource, sweeps: Sequence[Sweep] = ()
) -> Plan | None:
    """Start a run, or resume one. ``sweeps`` will follow, so their faults are refused now too."""
    if space.read_only:
        planner = Planner(space, thinks=source.settings.thinking)
        planner.add_study(roster, source, sweeps)
        return planner.plan()
    found = _detect_and_save(space, *_begin(space, roster, source, sweeps))
    space.save_results()
    found.require_scores()
    return None


def _begin(
    space: Workspace, roster: Roster, source: ProbeSource, sweeps: Sequence[Sweep]
) -> tuple[Roster, ProbeSource, list[ProbeSource]]:
    """Refuse all that can be refused, the cheap first; then start the run, or join it."""
    encoder = space.encoder(thinks=source.settings.thinking)
    source = source.fitted(encoder)
    if space.found is not None:
        source = source.changed(**dict(provenance.continuing(space.run, source)))
        # A run keeps its pilot's choice, even if the replies would be graded otherwise.
        source = source.after(space.run.pilot) if space.run.manifest.detection else source
        roster = roster.with_stored(source.settings, space.run.manifest.own_detectors)
    further = [fit_further(other, encoder) for other in further_sets(source)]
    for workload in (w for sweep in sweeps for w in sweep.workloads(source, encoder)):
        # Generated probes were made to fit.
        if workload.contents or source.rows:
            workload.rules.encoder.encode_all(workload.probes)
    if source.rows and any(sweep.settings.template.needs_means for sweep in sweeps):
        source.calibration(encoder)

    engine = space.load_engine()
    if spared := roster.spared(engine, space.run.settings.detectors if space.found else ()):
        source = source.changed(
            detectors=tuple(d for d in source.settings.detectors if d != spared)
        )
        roster = roster.with_stored(source.settings, {})
    roster.require_fit(engine)
    anatomy, sets = engine.anatomy, ["", *(f"@{other.name}" for other in further)]
    for settings in (sweep.settings for sweep in sweeps):
        for layer in anatomy.layers:
            site_of(layer, settings.template)
        names = [name + at for at in sets for name in source.settings.detectors]
        head_plan(settings, anatomy.shape, names)

    info = space.identify_model()
    if space.found is None:
        space.begin_run(source)
    run = space.run
    provenance.require_same_sets(run, further)
    if run.manifest.lens_hash is not None:
        require_same(run, {"--lens": run.manifest.lens_hash}, {"--lens": roster.lens_hash})
    space.source = source = source.after(run.pilot)
    run.manifest.model = info
    if source.rows and space.writes:
        run.save_probes(source.rows)
    return roster, source, further


def head_plan(
    settings: AblateSettings,
    shape: Shape,
    detectors: Sequence[str],
    lists: Mapping[str, list[Head]] | None = None,
) -> HeadPlan:
    """What --heads asks for, given these detectors. Without ``lists``, other names are files."""
    if lists is None:
        others = (name for name in settings.heads or () if name not in (*detectors, *RESERVED))
        lists = {name: load_heads(name, shape) for name in others if Path(name).exists()}
    return HeadPlan.of(settings, shape, detectors, lists)


def _detect_and_save(
    space: Workspace, roster: Roster, source: ProbeSource, further: Sequence[ProbeSource]
) -> Detected:
    run, earlier, tables = space.run, space.run.manifest.detection, space.tables
    at_least = earlier.trials if earlier else 0
    found = detection.detect(space.load_runner(), roster, source, further, at_least)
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
        manifest.lens_hash, manifest.own_detectors = roster.lens_hash, dict(roster.own)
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
    try:
        _ = run.trials(), run.other_records
        for name in run.detection.detectors:
            run.scores(name)
            run.trial_scores(name)
    except DamagedRunError:
        space.ranks.wait()
        roster = Roster({}).with_stored(run.settings, run.manifest.own_detectors)
        encoder = space.encoder(thinks=run.settings.thinking)
        further = [fit_further(other, encoder) for other in further_sets(space.source)]
        _detect_and_save(space, roster, space.source, further)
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
