"""What the commands that run a model do, each as one function."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from locos._ablation import Ablation
from locos._detectors import rankers
from locos._errors import InputError, warn
from locos._experiments import explain as explaining
from locos._experiments import provenance, stages
from locos._experiments.compression.prompts import Prompts, default_source
from locos._experiments.compression.study import OWN_RANKINGS, CompressionStudy
from locos._experiments.head_sets import RESERVED, HeadPlan
from locos._experiments.own_code import code_hash, imported
from locos._experiments.plan import Plan, Planner
from locos._experiments.roster import Roster
from locos._experiments.serving.replies import serve_replies
from locos._experiments.serving.server import command_words
from locos._experiments.sources import ProbeSource, fit_further, further_sets, read_source
from locos._experiments.workloads import Grader, Sweep, recall_beside
from locos._experiments.workspace import Workspace, model_or_run, workspace
from locos._explanation import Explanation
from locos._export.reading import has_ties, load_heads, ranked_kv_heads
from locos._heads import Head, Shape, as_head
from locos._kv import kv_order
from locos._model.checkpoint import write_checkpoint
from locos._model.compressed_cache import checked_layers
from locos._model.edits import Means, site_of
from locos._presets import Preset, preset_named
from locos._progress import visible
from locos._run.claiming import is_page, require_replaceable, require_same
from locos._run.dissociation import base, split_name
from locos._run.folder import Run
from locos._run.records import FISHER, INTACT, PARAMETRIC, PARAMETRIC_TASKS
from locos._selection import select
from locos._settings import AblateSettings, CompressSettings, DetectSettings, FileSettings

Options = Mapping[str, Any]
_SAMPLING = ("temperature", "top_p", "top_k", "seeds")


@dataclass(frozen=True)
class Invocation:
    """What every command on a run folder is given."""

    path: Path
    # Fields of the model's Source.
    loading: Options
    # As the run records it.
    words: list[str]
    dry_run: bool = False


@dataclass(frozen=True)
class Done:
    run: Run
    # The task, heads, k and mode of each point that the command measured.
    measured: Collection[tuple[str, str, int, str]] = ()


def study(
    call: Invocation, preset: str | None, detection: Options, ablation: Options | None
) -> Done | Plan:
    """Detect; and, unless ``ablation`` is None, ablate and report. Refusals come before trials."""
    chosen = preset_named(preset)
    roster, source = _detecting(chosen, detection)
    with workspace(
        call.path, call.loading, visible, read_only=call.dry_run, model_of_run=False
    ) as space:
        if space.found is not None:
            if chosen.short_length and _detects_at_full_length(space.run):
                roster, source = _detecting(replace(chosen, short_length=None), detection)
            source = source.changed(format_1=space.run.settings.format_1)
        sweeps = []
        if ablation is not None:
            shared = (*FileSettings.model_fields, "thinking", "max_new_tokens")
            given = {name: detection[name] for name in shared if name in detection} | dict(ablation)
            grader, keep = (
                _grader(given.pop("grade", None), space),
                given.pop("keep_overlap", False),
            )
            family = _model_type(space) if chosen.sampling else ""
            each = chosen.ablations(given, source.settings.probes, family)
            each = _testing(each, roster) if each else []
            history = stages.history(space)
            sweeps = [Sweep(s, source.settings, history, grader, keep_overlap=keep) for s in each]
            _warn_of_idle(ablation, sweeps)
        if call.dry_run:
            planner = Planner(space, thinks=source.settings.thinking)
            planner.add_study(roster, source, sweeps)
            return planner.plan()

        found = stages.store_detection(space, *_begin(space, roster, source, sweeps))
        stages.finish(space, call.words)
        found.require_scores()
        for sweep in sweeps:
            stages.AblationStage(space, sweep, _head_plan(sweep.settings, space.run)).run()
            stages.finish(space, call.words)
        return _done(space, report=bool(sweeps))


def ablate(call: Invocation, options: Options, serve: str | None = None) -> Done | Plan:
    given = dict(options)
    reference, keep = given.pop("grade", None), given.pop("keep_overlap", False)
    settings = AblateSettings.of(**given)
    server = None if serve is None else command_words(serve)
    if server and settings.template.scope == "decode":
        raise InputError("Weights cannot hold --scope decode, so --serve cannot be used with it.")
    with workspace(call.path, call.loading, visible, read_only=call.dry_run) as space:
        if server and space.ranks.size > 1:
            raise InputError("--serve runs without torchrun. Let the server use the GPUs.")
        recall = recall_beside([settings], _head_plan(settings, space.run).names)
        shared = space.run.settings, stages.history(space), _grader(reference, space)
        sweeps = [Sweep(each, *shared, keep_overlap=keep) for each in (settings, *recall)]
        _warn_of_idle(options, sweeps)
        # A stage reads the run as the one before it has left it.
        due = (stages.AblationStage(space, s, _head_plan(s.settings, space.run)) for s in sweeps)
        if call.dry_run:
            planner = Planner(space, thinks=space.run.settings.thinking)
            for stage in due:
                planner.add_ablation(stage)
            return planner.plan()
        stages.restore_detection(space)
        serving = partial(serve_replies, server, space) if server else None
        measured = [point for stage in due for point in stage.run(serving)]
        recalled = [point for point in measured if base(point[0]) in PARAMETRIC_TASKS]
        measured += [(PARAMETRIC + split_name(point[0])[1], *point[1:]) for point in recalled]
        stages.finish(space, call.words)
        return _done(space, measured)


def compress(call: Invocation, options: Options, *, names_model: bool = False) -> Done | Plan:
    """On the run's own model; or on one that the call names, in a run that may be new."""
    settings = CompressSettings.of(**options)
    with workspace(
        call.path,
        call.loading,
        visible,
        read_only=call.dry_run,
        model_of_run=not names_model,
        needs_scores=False,
    ) as space:
        if space.found and not call.dry_run:
            stages.restore_detection(space)
        source = space.source if space.found else default_source(settings)
        thinks, seed = source.settings.thinking, source.settings.seed
        prompts = Prompts.of(settings, source, space.encoder(thinks=thinks), settings.prompts)
        study = CompressionStudy(
            settings, prompts, _kv_rankings(space, settings, call.dry_run), seed
        )
        _warn_of_calibration(study, space.found)
        if call.dry_run:
            planner = Planner(space, thinks=thinks)
            planner.add_compression(study)
            return planner.plan()
        if space.found is None:
            checked_layers(space.engine)
            space.found = Run(space.path, provenance.new_manifest(source, space.model_info))
            space.run.manifest.only_compress = True
            space.save_manifest()
        summary, accuracy, divergence = study.run(space.runner)
        summary.recommendation += "" if source.holds_out else " Nothing was held out."
        scored = (name for name in study.given if name in space.run.detection.detectors)
        if tied := ", ".join(name for name in scored if has_ties(space.run.scores(name))):
            summary.recommendation += f" KV heads that tie in {tied} are in a random order."
        space.tables.set_compression(accuracy, divergence)
        space.run.manifest.compression = summary
        stages.finish(space, call.words)
        return _done(space)


def export_checkpoint(path: Path, loading: Options, ablation: Ablation, output: Path) -> bool:
    """Returns whether attention biases had to be switched on."""
    with workspace(path, loading, visible) as space:
        source, stored = space.source, space.run.manifest.model
        runner, encoder = space.runner, space.encoder(thinks=source.settings.thinking)
        note = {"model": stored.name, "revision": stored.revision}

        def means() -> Means:
            return runner.means(source.calibration(encoder), ablation)

        return write_checkpoint(runner.engine, runner.tokenizer, ablation, means, note, output)


def explain(
    target: str,
    loading: Options,
    settings: DetectSettings,
    context: str,
    question: str,
    k: int,
    answer: str | None,
) -> Explanation:
    """With a run, its top heads are used. With a model, the answer picks its own."""
    with ExitStack() as stack:
        space = model_or_run(target, loading, stack)
        heads: list[Head] | int = k
        if run := space.found:
            scores = run.scores(run.main_detector)
            heads = select(scores, min(k, len(scores.values)), None, significant=False).heads
        tokenizer = space.tokenizer
        if run:
            _ = space.model_info
        asked = context, question, heads, answer
        return explaining.explain(space.engine, tokenizer, settings, *asked)


def _detecting(preset: Preset, given: Options) -> tuple[Roster, ProbeSource]:
    roster = Roster.of(given.get("detectors"), given.get("lens"))
    # Each of its rounds reads the probes again, so it comes unasked only where they are short.
    if preset.shortens(given) and not (given.get("detectors") or given.get("thinking")):
        roster = roster.offering_joint()
    source = read_source(preset.detection({**given, "detectors": list(roster.detectors)}))
    roster.require_suited(source.settings, source.rows)
    return roster, source


def _detects_at_full_length(run: Run) -> bool:
    """Such a run goes on as it began, whichever way its preset takes for new ones."""
    return run.settings.ablation_needles is None and not run.is_only_compressed


def _testing(asked: Sequence[AblateSettings], roster: Roster) -> list[AblateSettings]:
    """Whoever brings a detector, or pays for a joint one, wants it tested."""
    joint, each = [detector.name for detector in roster.joint], []
    for settings in asked:
        own = [*joint, *roster.own] if settings is asked[0] else joint
        usual = tuple(dict.fromkeys([*settings.default_heads, *own]))
        each.append(settings.model_copy(update={"default_heads": usual}))
    return each + recall_beside(each, each[0].heads or joint)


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

    if spared := roster.spared(space.engine, space.run.settings.detectors if space.found else ()):
        source = source.changed(
            detectors=tuple(d for d in source.settings.detectors if d != spared)
        )
        roster = roster.with_stored(source.settings, {})
    roster.require_fit(space.engine)
    anatomy, sets = space.engine.anatomy, ["", *(f"@{other.name}" for other in further)]
    for settings in (sweep.settings for sweep in sweeps):
        for layer in anatomy.layers:
            site_of(layer, settings.template)
        names = [name + at for at in sets for name in source.settings.detectors]
        HeadPlan.of(
            settings, anatomy.shape, names, _head_files(settings.heads, names, anatomy.shape)
        )

    info = space.model_info
    if space.found is None:
        space.found = Run(space.path, provenance.new_manifest(source, info))
        space.save_manifest()
    run = space.run
    provenance.require_same_sets(run, further)
    if run.manifest.lens_hash is not None:
        require_same(run, {"--lens": run.manifest.lens_hash}, {"--lens": roster.lens_hash})
    space.source = source = source.after(run.pilot)
    run.manifest.model = info
    if source.rows and space.writes:
        run.save_probes(source.rows)
    return roster, source, further


def _done(
    space: Workspace, measured: Collection[tuple[str, str, int, str]] = (), *, report: bool = False
) -> Done:
    """A page that is there must not go stale."""
    page = space.path / "report.html"
    if space.writes and (report or page.exists()):
        from locos._report.page import write_report

        try:
            require_replaceable(page, is_page, own=space.path.resolve() / page.name)
        except InputError:
            warn(f"{page} is yours or read-only, so it is left as it was.")
        else:
            write_report([space.run], page)
            print(f"Report: {page}", file=sys.stderr)
    return Done(space.run, measured)


def _model_type(space: Workspace) -> str:
    with suppress(InputError):  # It is said when the model is loaded, after faults in the tasks.
        return getattr(space.model.config(), "model_type", "")
    return ""


def _grader(reference: str | None, space: Workspace) -> Grader | None:
    if reference is None:
        return None
    if not callable(grade := imported(reference)):
        raise InputError(f"--grade {reference} is not a function of a reply and a row.")
    owners = {"+thinking": "", "+overlap": "", **(space.found.graders if space.found else {})}
    suffix = "+" + reference.partition(":")[2]
    if owners.get(suffix, reference) != reference:
        suffix = "+" + reference.replace(":", "-")
    return Grader(grade, suffix, code_hash(reference, grade), reference)


def _head_plan(settings: AblateSettings, run: Run) -> HeadPlan:
    shape, detectors = run.manifest.model.shape, run.detection.detectors
    return HeadPlan.of(settings, shape, detectors, _head_files(settings.heads, detectors, shape))


def _warn_of_calibration(study: CompressionStudy, run: Run | None) -> None:
    earlier, prompts = run and run.manifest.compression, study.settings.prompts
    if prompts and FISHER not in study.given:
        warn(f"--prompts calibrates {FISHER}, which --heads leaves out.")
    if earlier and earlier.prompts and not prompts:
        warn(
            f"This replaces a study that was calibrated on {earlier.prompts}. To keep to your own "
            "prompts, give --prompts again; nothing is computed twice."
        )


def _kv_rankings(
    space: Workspace, settings: CompressSettings, dry_run: bool
) -> dict[str, list[Head] | None]:
    run = space.found
    detectors = run.manifest.detection.detectors if run and run.manifest.detection else []
    found: dict[str, list[Head] | None] = {}
    for name in settings.heads or (FISHER, *rankers(detectors), "random"):
        if name in OWN_RANKINGS:
            found[name] = None
        elif name in detectors:
            # The order that the run measured stays, however its ties were broken.
            earlier = space.run.manifest.compression
            stored = earlier.rankings.get(name, []) if earlier else []
            found[name] = [*map(as_head, stored)] or ranked_kv_heads(space.run.scores(name))
        elif name == INTACT or not Path(name).exists():
            known = ", ".join([*OWN_RANKINGS, *detectors])
            raise InputError(f"--heads {name} is neither a file nor one of: {known}.")
        elif run or not dry_run:
            shape = run.manifest.model.shape if run else space.engine.anatomy.shape
            found[name] = kv_order(load_heads(name, shape), shape)
        else:
            found[name] = []
    return found


def _head_files(
    names: Iterable[str] | None, detectors: Sequence[str], shape: Shape
) -> dict[str, list[Head]]:
    files = (n for n in names or () if n not in (*detectors, *RESERVED) and Path(n).exists())
    return {name: load_heads(name, shape) for name in files}


def _warn_of_idle(typed: Options, sweeps: Sequence[Sweep]) -> None:
    free = [sweep.settings for sweep in sweeps if sweep.takes_sampling]
    sampled = any(settings.temperature for settings in free)
    for name in (name for name in (*_SAMPLING, "thinking") if name in typed):
        if not (free if name in ("temperature", "thinking") else sampled):
            warn(
                f"--{name.replace('_', '-')} changes nothing here. The probes are answered as in "
                "detection, and only musique, babilong and task files are sampled."
            )
