"""A run folder with its model loaded: starting one, and coming back to one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._experiments.detection import detect
from locos._experiments.lab import Lab
from locos._experiments.material import Material
from locos._experiments.pilot import designs_of, run_pilot
from locos._experiments.scoring import lens_hash
from locos._model.checks import context_limit, verified
from locos._model.engine import Engine
from locos._model.identity import describe, library_versions
from locos._model.lens import read_lens, require_fit
from locos._model.loading import Source, eos_ids
from locos._probes.builtin import Design
from locos._progress import Progress
from locos._run.claiming import claimed, require_same, require_same_model
from locos._run.folder import Run
from locos._run.records import Manifest, ModelInfo
from locos._run.work import Work, content_key
from locos._settings import BUILTIN, DetectSettings
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import Reader
from locos._version import __version__

# A run may move with its files, so these are compared by content; the others may grow.
_NOT_COMPARED = {"probes", "filler", "lens", "trials", "detectors"}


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
        if self.command not in self.run.manifest.commands:
            self.run.manifest.commands.append(self.command)
        self.run.save_manifest()


def make_lab(
    engine: Engine, tokenizer: Any, material: Material, work: Work, progress: Progress
) -> Lab:
    model = engine.tap.model
    encoder = Encoder(
        tokenizer, thinks=material.settings.thinking, limit=context_limit(model.config)
    )
    reader = Reader(encoder, eos_ids(model, tokenizer), material.max_new_tokens)
    return Lab(engine, reader, work, progress)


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
    precheck: Callable[[Lab, Material], None] | None = None,
) -> Iterator[Job]:
    """Run or resume detection. All that can be refused is refused before the first trial."""
    material = Material.read(settings)
    with claimed(path) as run:
        if run is not None:
            material = replace(material, settings=_continuing(run, material))
        settings = material.settings
        tokenizer, config = source.tokenizer(), source.config()
        limit = context_limit(config) if config else None
        material.require_fit(Encoder(tokenizer, thinks=settings.thinking, limit=limit))
        with verified(source.model()) as engine:
            lens = load_lens(settings, engine)
            lab = make_lab(engine, tokenizer, material, Work(), progress)
            if precheck is not None:
                precheck(lab, material)
            info = _model_info(source, engine, tokenizer)
            if run is None:
                run = Run(path, _new_manifest(material, info))
                run.save_manifest()
            require_same_model(run, info)
            if run.manifest.lens_hash is not None:
                require_same(run, {"--lens": run.manifest.lens_hash}, {"--lens": lens_hash(lens)})
            _warn_of_other_versions(run)
            run.manifest.model = info
            if material.rows is not None:
                run.save_probes(material.rows)
            job = Job(run, replace(lab, work=Work(path / "work")), material, command)
            _detect(job, lens)
            yield job


@contextmanager
def reopened(
    path: Path, changes: dict[str, Any], command: list[str], progress: Progress
) -> Iterator[Job]:
    """A finished detection with its model; ``changes`` say where and how to load that now."""
    Run.open(path).require_scores()
    with claimed(path) as run:
        assert run is not None
        settings = DetectSettings.of(**run.manifest.settings)
        if settings.probes == BUILTIN:
            if settings.filler and not settings.filler.exists():
                raise InputError(
                    f"The run's filler is no longer at {settings.filler}. Repeat its "
                    "`locos detect` command with the new --filler; nothing is computed again."
                )
            material = Material.read(settings)
        else:
            material = Material(settings, rows=run.probes())
        require_same(run, {"data": run.manifest.data_hash}, {"data": material.hash})
        with model_of(run, changes) as (engine, tokenizer):
            _warn_of_other_versions(run)
            lab = make_lab(engine, tokenizer, material, Work(path / "work"), progress)
            yield Job(run, lab, material, command)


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
        require_same_model(run, _model_info(source, engine, tokenizer))
        yield engine, tokenizer


def _detect(job: Job, lens: Any) -> None:
    run = job.run
    run.manifest.pilot = run_pilot(job.lab, job.material)
    found = detect(job.lab, job.material, run.manifest.pilot, lens)
    earlier = run.manifest.detection
    # Only now, so that run.json describes the results beside it, also after an interruption.
    run.manifest.settings = _recorded(job.material.settings)
    run.manifest.lens_hash = lens_hash(lens)
    if earlier is None or earlier.trials != found.summary.trials:
        run.retract_detection()
    run.save_trials(found.trials)
    for name, scores in found.scores.items():
        run.save_scores(scores, found.trial_scores[name])
    run.manifest.detection = found.summary
    job.finish()
    found.require_scores()


def _continuing(run: Run, material: Material) -> DetectSettings:
    """The settings with which to go on, unless they describe another run."""
    asked, stored = material.settings, DetectSettings.of(**run.manifest.settings)

    def compared(settings: DetectSettings, data: str) -> dict[str, object]:
        values = settings.model_dump(mode="json", exclude=_NOT_COMPARED)
        flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
        return flags | {"data (--probes or --filler)": data}

    require_same(run, compared(stored, run.manifest.data_hash), compared(asked, material.hash))
    finished = run.manifest.detection
    if finished is not None and material.trial_count < finished.trials:
        name = "--trials (can only grow)"
        require_same(run, {name: finished.trials}, {name: material.trial_count})
    detectors = tuple(dict.fromkeys(stored.detectors + asked.detectors))
    return asked.model_copy(update={"detectors": detectors, "lens": asked.lens or stored.lens})


def _new_manifest(material: Material, model: ModelInfo) -> Manifest:
    return Manifest(
        seed=material.settings.seed,
        settings=_recorded(material.settings),
        model=model,
        data_hash=material.hash,
        versions=_versions(),
    )


def _versions() -> dict[str, str]:
    return {"locos": __version__} | library_versions()


def _warn_of_other_versions(run: Run) -> None:
    then = run.manifest.versions
    if changed := [
        f"{n} {then.get(n)} (now {v})" for n, v in _versions().items() if then.get(n) != v
    ]:
        warnings.warn(
            f"The run was started with {', '.join(changed)}. New results may round differently.",
            stacklevel=2,
        )


def _recorded(settings: DetectSettings) -> dict[str, Any]:
    stored = settings.model_dump(mode="json")
    # Later commands may run from another directory.
    for name in ("filler", "lens"):
        stored[name] = stored[name] and str(Path(stored[name]).resolve())
    return stored


def _model_info(source: Source, engine: Engine, tokenizer: Any) -> ModelInfo:
    shape = engine.anatomy.shape
    local = Path(source.name)
    return ModelInfo(
        name=str(local.resolve()) if local.is_dir() else source.name,
        trust_remote_code=source.trust_remote_code,
        template_hash=content_key(tokenizer.chat_template, sorted(tokenizer.get_vocab().items())),
        query_heads=shape.query_heads,
        kv_heads=shape.kv_heads,
        **describe(engine.tap.model, source),
    )
