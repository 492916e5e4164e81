"""Saving a run's model with some heads ablated in its weights."""

from pathlib import Path

from locos._ablation import Ablation
from locos._experiments.job import Job
from locos._model.checkpoint import write_checkpoint


def save_checkpoint(job: Job, ablation: Ablation, path: Path) -> bool:
    """Returns whether attention biases had to be switched on. The job's model is used up."""
    lab, source = job.lab, job.run.manifest.model
    return write_checkpoint(
        lab.engine,
        lab.reader.encoder.tokenizer,
        ablation,
        lambda: lab.means(job.calibration(), ablation),
        {"model": source.name, "revision": source.revision},
        path,
    )
