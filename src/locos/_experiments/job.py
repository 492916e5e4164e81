"""A run folder with its model loaded: starting one, and coming back to one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._experiments import provenance
from locos._experiments.detection import detect
from locos._experiments.lab import Lab
from locos._experiments.material import Material, is_file
from locos._experiments.other_sets import add_other_set, require_all_fit
from locos._experiments.pilot import designs_of, run_pilot
from locos._experiments.scoring import lens_hash
from locos._experiments.team import Team, joined
from locos._model.attention.lens import read_lens, require_fit
from locos._model.checks import context_limit, verified
from locos._model.decoding.engine import Engine
from locos._model.decoding.memory import room_for
from locos._model.loading import Source, eos_ids
from locos._probes.builtin import Design
from locos._progress import Progress, silent
from locos._run.claiming import claimed, require_same, require_same_model
from locos._run.folder import MANIFEST, Run
from locos._run.work import Work
from locos._settings import DetectSettings
from locos._trials.encoding import Encoder, Trial
from locos._trials.packing import Room
from locos._trials.replies import ReplyRules


@dataclass(frozen=True)
class Job:
    run: Run
    lab: Lab
    material: Material
    command: list[str]

    @property
    def designs(self) -> list[Design]:
        return designs_of(self.material.settings, self.run.manifest.pilot)

    def calibration(self) -> list[Trial]:
        return self.material.calibration(self.lab.reader.encoder, self.designs)

    def finish(self) -> None:
        """Record the command. Afterwards every process sees the run as the leader left it."""
        run, team = self.run, self.lab.team
        if self.command not in run.manifest.commands:
            run.manifest.commands.append(self.command)
        if team.leads:
            run.save_manifest()
        leaders, *_ = team.gather(run.manifest.model_dump_json().encode())
        if not team.leads:
            run.manifest = run.manifest.model_validate_json(leaders)


def make_lab(
    engine: Engine, tokenizer: Any, material: Material, work: Work, progress: Progress
) -> Lab:
    model = engine.tap.model
    encoder = Encoder(
        tokenizer, thinks=material.settings.thinking, limit=context_limit(model.config)
    )
    reader = ReplyRules(encoder, eos_ids(model, tokenizer), material.max_new_tokens)
    return Lab(engine, reader, work, progress, room=room_for(engine))


def load_lens(settings: DetectSettings, engine: Engine) -> Any:
    """The lens's translators, if there is a lens. Also refuses a readout that cannot work."""
    if "locos-exact" in settings.detectors:
        _ = engine.direct_path
    if settings.lens is None:
        return None
    lens, anatomy = read_lens(settings.lens), engine.anatomy
    require_fit(lens, len(anatomy.blocks), anatomy.input_of(anatomy.unembedding).shape[-1])
    return lens


@contextmanager
def detected(
    source: Source,
    path: Path,
    settings: DetectSettings,
    command: list[str],
    progress: Progress,
    precheck: Callable[[Lab, Material, list[str]], None] | None = None,
) -> Iterator[Job]:
    """Run or resume detection. All that can be refused is refused before the first trial.

    ``precheck`` is also given the names that the scores will have.
    """
    material = Material.read(settings)
    with _held(path) as (team, run):
        if run is not None:
            material = replace(material, settings=provenance.continuing(run, material))
        settings, others = material.settings, material.read_others()
        tokenizer, config = source.tokenizer(), source.config()
        limit = context_limit(config) if config else None
        require_all_fit(material, others, Encoder(tokenizer, thinks=settings.thinking, limit=limit))
        with verified(source.model()) as engine:
            lens = load_lens(settings, engine)
            lab = make_lab(engine, tokenizer, material, Work(), progress)
            if config is None:  # An adapter's limit is known only now, from its base model.
                require_all_fit(material, others, lab.reader.encoder)
            if precheck is not None:
                sets = ["", *(f"@{other.name}" for other in others)]
                precheck(lab, material, [d + at for at in sets for d in settings.detectors])
            info = provenance.model_info(source, engine, tokenizer)
            is_new, run = run is None, run or Run(path, provenance.new_manifest(material, info))
            if is_new and team.leads:
                run.save_manifest()
            require_same_model(run, info)
            provenance.require_same_sets(run, others)
            if run.manifest.lens_hash is not None:
                require_same(run, {"--lens": run.manifest.lens_hash}, {"--lens": lens_hash(lens)})
            provenance.warn_of_other_versions(run)
            run.manifest.model = info
            if material.rows is not None and team.leads:
                run.save_probes(material.rows)
            job = Job(run, _shared(lab, team, path), material, command)
            _detect(job, others, lens)
            yield job


@contextmanager
def reopened(
    path: Path, changes: dict[str, Any], command: list[str], progress: Progress
) -> Iterator[Job]:
    """A finished detection with its model; ``changes`` say where and how to load that now."""
    Run.open(path).require_scores()
    with _held(path) as (team, run):
        assert run is not None
        material = _stored_material(run)
        require_same(run, {"data": run.manifest.data_hash}, {"data": material.hash})
        with model_of(run, changes) as (engine, tokenizer):
            provenance.warn_of_other_versions(run)
            lab = make_lab(engine, tokenizer, material, Work(), progress)
            yield Job(run, _shared(lab, team, path), material, command)


@contextmanager
def model_of(run: Run, changes: dict[str, Any]) -> Iterator[tuple[Engine, Any]]:
    # Remote code is never run on a folder's say-so: only this command's flag allows it.
    stored = run.manifest.model
    source = Source(
        stored.name, None if changes.get("name") else stored.revision, dtype=stored.dtype
    )
    source = replace(source, **{name: value for name, value in changes.items() if value})
    try:
        tokenizer = source.tokenizer()
    except InputError as error:
        raise InputError(f"{error}\nIf the run's model has moved, give it as --model.") from error
    with verified(source.model()) as engine:
        require_same_model(run, provenance.model_info(source, engine, tokenizer))
        yield engine, tokenizer


@contextmanager
def _held(path: Path) -> Iterator[tuple[Team, Run | None]]:
    """The folder, claimed by the leader for the whole team, and its run if it has one."""
    with joined() as team, claimed(path) if team.leads else nullcontext() as run:
        team.wait()
        if not team.leads:
            if not path.is_dir():
                raise InputError(f"This machine does not see {path}. Use a shared file system.")
            run = Run.open(path) if (path / MANIFEST).exists() else None
        team.wait()
        yield team, run


def _shared(lab: Lab, team: Team, path: Path) -> Lab:
    """The lab on the run's stored work. All processes start from the same records and packs."""
    work = Work(path / "work") if team.leads else None
    team.wait()
    work = work or Work(path / "work", team.rank)
    rooms = [sent.split() for sent in team.gather(b"%d %d %d" % lab.room)]
    room = min(Room(*map(int, each)) for each in rooms)
    progress = lab.progress if team.leads else silent
    return replace(lab, work=work, team=team, room=room, progress=progress)


def _stored_material(run: Run) -> Material:
    settings = DetectSettings.of(**run.manifest.settings)
    if is_file(settings.probes):
        return Material(settings, rows=run.probes())
    for flag, file in (
        ("--filler", settings.filler),
        ("--probes", settings.probes.partition("=")[2]),
    ):
        if file and not Path(file).exists():
            raise InputError(
                f"The run's data is no longer at {file}. Repeat its `locos detect` command with "
                f"the new {flag}; nothing is computed again."
            )
    return Material.read(settings)


def _detect(job: Job, others: Sequence[Material], lens: Any) -> None:
    run, earlier = job.run, job.run.manifest.detection
    run.manifest.pilot = run_pilot(job.lab, job.material)
    at_least = earlier.trials if earlier else 0
    found = detect(job.lab, job.material, run.manifest.pilot, lens, at_least=at_least)
    for other in others if found.scores else ():
        add_other_set(found, job.lab, other, lens)
    if job.lab.team.leads:
        # Only now, so that run.json describes the results beside it, also after an interruption.
        run.manifest.settings = provenance.recorded(job.material.settings)
        run.manifest.lens_hash = lens_hash(lens)
        if earlier is None or not found.extends(earlier):
            run.retract_detection()
        run.save_trials(found.trials)
        for name, trials in found.other_trials.items():
            run.save_trials(trials, name)
        for name, scores in found.scores.items():
            run.save_scores(scores, found.trial_scores[name])
        run.manifest.detection = found.summary
    job.finish()
    found.require_scores()
