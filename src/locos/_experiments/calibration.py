"""The means that stand in for ablated heads, for a model that is handed in from Python."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from locos._ablation import Ablation
from locos._experiments import provenance
from locos._experiments.runner import Runner
from locos._experiments.sources import read_source, stored_source
from locos._model.edits import Means
from locos._model.engine import Engine
from locos._model.loading import Source
from locos._probes.probe import Probe
from locos._run import migrate
from locos._run.claiming import require_same_model
from locos._run.folder import Run
from locos._run.journal import Journal
from locos._settings import DetectSettings


def calibration_means(
    engine: Engine, ablation: Ablation, tokenizer: Any, texts: Sequence[str] | None
) -> Means:
    """Over the texts, or else over the built-in calibration prompts."""
    runner = Runner.of(engine, tokenizer)
    encoder = replace(runner.encoder(), plain_texts=True)
    if texts is None:
        trials = read_source(DetectSettings()).fitted(encoder).calibration(encoder)
    else:
        probes = [Probe(f"calibration {i}", text, None, (), (), "") for i, text in enumerate(texts)]
        trials = encoder.encode_all(probes)
    return runner.means(trials, ablation)


def run_means(engine: Engine, tokenizer: Any, path: Path, ablation: Ablation) -> Means:
    """Those that the run's own ablations use. They are computed only if the run has none yet."""
    run = Run.open(path)
    require_same_model(
        run, provenance.model_info(Source(run.manifest.model.name), engine, tokenizer)
    )
    runner = replace(Runner.of(engine, tokenizer), journal=Journal(path / "work", read_only=True))
    source = stored_source(run)
    if migrate.is_old(run.manifest):
        provenance.check_stored_scores(run, runner, source)
    return runner.means(source.calibration(runner.encoder(thinks=run.settings.thinking)), ablation)
