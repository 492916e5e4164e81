"""What a run records about how it was made, and whether a later command may resume it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from locos import __version__
from locos._errors import InputError, warn
from locos._model.engine import Engine
from locos._model.loading import Source, describe, library_versions
from locos._options import DetectSettings
from locos._presets import is_file
from locos._run import migrate
from locos._run.folder import Run
from locos._run.journal import content_key
from locos._run.records import Manifest, ModelInfo
from locos._run.sources import ProbeSource

# Settings that may differ on resuming. Files, and the options for reading them, are compared by
# content hash, so that they can move. Trials, detectors and extra probe sets may be added.
_NOT_COMPARED = {"probes", "filler", "lens", "trials", "most_trials", "detectors", "also"}
_NOT_COMPARED |= {"also_trials", "preset", "field", "encoding", "skip_bad_rows", "added_lengths"}


def new_manifest(source: ProbeSource, model: ModelInfo) -> Manifest:
    return Manifest(
        seed=source.settings.seed,
        settings=recorded(source.settings),
        model=model,
        data_hash=source.hash,
        versions=_versions(),
    )


def recorded(settings: DetectSettings) -> dict[str, Any]:
    """The settings for run.json. Paths become absolute, for commands run from elsewhere."""
    stored = settings.model_dump(mode="json")
    for name in ("filler", "lens"):
        stored[name] = stored[name] and str(Path(stored[name]).resolve())
    if not is_file(settings.probes):
        stored["probes"] = _resolved(settings.probes)
    stored["also"] = list(map(_resolved, settings.also))
    return stored


def model_info(source: Source, engine: Engine, tokenizer: Any, *, hashed: bool = True) -> ModelInfo:
    """Hashing reads the weights, so a run in memory skips it: that cannot be resumed anyway."""
    shape, local = engine.structure.shape, Path(source.name)
    found: dict[str, Any] = {"query_heads": shape.query_heads, "kv_heads": shape.kv_heads}
    if not hashed:
        unknown = "architecture", "dtype", "device", "weights_hash", "template_hash"
        return ModelInfo.model_validate(found | dict.fromkeys(unknown, "") | {"name": source.name})
    return ModelInfo(
        name=str(local.resolve()) if local.is_dir() else source.name,
        trust_remote_code=source.trust_remote_code,
        template_hash=content_key(tokenizer.chat_template, sorted(tokenizer.get_vocab().items())),
        **found | describe(engine.hook.model, source),
    )


def _resolved(spec: str) -> str:
    """A value of --probes (FILE, NAME or NAME=PATH) with an absolute path."""
    if is_file(spec):
        return str(Path(spec).resolve())
    name, _, path = spec.partition("=")
    return f"{name}={Path(path).expanduser().resolve()}" if path else name


def _versions() -> dict[str, str]:
    return {"locos": __version__} | library_versions()


def warn_of_other_versions(run: Run) -> None:
    then, now = run.manifest.versions, _versions()
    if changed := [f"{n} {then.get(n)} (now {now[n]})" for n in now if then.get(n) != now[n]]:
        warn(f"The run was started with {', '.join(changed)}. New results may round differently.")


def require_same(run: Run, stored: dict[str, object], asked: dict[str, object]) -> None:
    differences = [
        f"  {name}: the run has {_shown(stored.get(name))}, this command {_shown(value)}"
        for name, value in asked.items()
        if stored.get(name) != value
    ]
    if differences:
        raise InputError(
            "\n".join([f"{run.path} holds another run.", *differences])
            + "\nRepeat its settings to resume it, or choose another folder."
        )


def require_same_model(run: Run, model: ModelInfo) -> None:
    """Models are compared by content, so the name or path may differ."""
    # Releases of transformers add and remove config entries, so compare only the shared ones.
    settings = sorted(run.manifest.model.config.keys() & model.config.keys())

    def identity(info: ModelInfo) -> dict[str, object]:
        return {
            **{f"model config, {name}": info.config[name] for name in settings},
            "--dtype": info.dtype,
            "model weights": info.weights_hash,
            "model config": info.config_hash,
            "tokenizer and chat template": info.template_hash,
        }

    stored, asked = identity(run.manifest.model), identity(model)
    if stored != asked:
        stored["model"], asked["model"] = run.manifest.model.name, model.name
    require_same(run, stored, asked)


def _shown(value: object) -> str:
    """A setting as the user would type it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "the default"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def continuing(run: Run, source: ProbeSource) -> DetectSettings:
    """The settings to resume the run with. Raises if they conflict with the stored ones."""
    asked, stored, manifest = source.settings, run.settings, run.manifest
    if run.is_only_evaluated:
        raise InputError(f"locos.evaluate made {run.path}, for other scores. Choose a new folder.")
    if run.is_only_compressed:
        # Its probe settings are only defaults, so the first detection replaces them.
        manifest.settings = recorded(asked)
        manifest.data_hash, manifest.seed = source.hash, asked.seed
        return asked

    def compared(settings: DetectSettings, data: str) -> dict[str, object]:
        values = settings.model_dump(mode="json", exclude=_NOT_COMPARED)
        flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
        return flags | {"data (--probes or --filler)": data}

    if migrate.is_old(manifest) and source.rows and source.hash != manifest.data_hash:
        warn(migrate.OTHER_ROWS)
    require_same(run, compared(stored, manifest.data_hash), compared(asked, source.hash))
    finished = manifest.detection
    if finished is not None and source.trial_count < finished.trials:
        name = "--trials (can only grow)"
        require_same(run, {name: finished.trials}, {name: source.trial_count})
    if not manifest.commands:
        # No command has finished. Do not keep the stored detectors: one may be why it failed.
        return asked
    # If an extra probe set is named again, take its new path.
    also = {Path(spec.partition("=")[0]).name: spec for spec in stored.also + asked.also}
    grown = {
        "detectors": tuple(dict.fromkeys(stored.detectors + asked.detectors)),
        "lens": asked.lens or stored.lens,
        "also": tuple(also.values()),
    }
    return asked.model_copy(update=grown)


def agree(found: Any, stored: np.ndarray, engine: Engine) -> bool:
    """Whether two vectors of scores are equal up to the model's rounding error."""
    return bool(
        np.linalg.norm(found - stored) <= engine.structure.tolerance * np.linalg.norm(stored)
    )


def require_same_sets(run: Run, others: Sequence[ProbeSource]) -> None:
    """An extra probe set must not change, since ablations may depend on its scores."""
    stored = run.manifest.detection.other_sets if run.manifest.detection else {}
    for other in others:
        if other.name in stored:
            label = f"data of {other.name}"
            require_same(run, {label: stored[other.name].data_hash}, {label: other.hash})
