"""Saving a run's model with some heads ablated in its weights."""

import json
import tempfile
from pathlib import Path

from locos._ablation import Ablation
from locos._errors import InputError
from locos._experiments.job import Job
from locos._files import PARTIAL
from locos._model.checkpoint import Baker


def require_free(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Name a new or empty folder for the checkpoint.")


def save_checkpoint(job: Job, ablation: Ablation, path: Path) -> bool:
    """Returns whether attention biases had to be switched on. The job's model is used up."""
    baker = Baker(job.lab.engine, ablation)
    means = job.lab.means(job.calibration(), ablation) if ablation.needs_means else None
    source = job.run.manifest.model
    note = {
        "model": source.name,
        "revision": source.revision,
        "mode": ablation.mode,
        "heads": list(map(str, ablation.heads)),
    }
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL, dir=path.parent) as scratch:
        staged = Path(scratch) / "checkpoint"
        baker.save(staged, job.lab.reader.encoder.tokenizer, means)
        (staged / "locos_ablation.json").write_text(json.dumps(note, indent=2) + "\n")
        staged.replace(path)
    return bool(baker.new_biases)
