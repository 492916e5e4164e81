"""Run folders made from given per-trial scores, without a model."""

import numpy as np

from locos._export.job import run_export
from locos._heads import Shape
from locos._options import ExportSettings
from locos._run.folder import Run
from locos._run.records import Detection, Manifest, ModelInfo, TrialRecord
from locos._run.scores import Scores
from locos._stats import mean_interval

# More than 10 layers, so that sorting the keys as strings would change their order.
GROUPED = Shape((8,) * 12, (2,) * 12)
HYBRID = Shape((0, 4, 0, 4, 0), (0, 2, 0, 2, 0))


def signed_scores(shape, trials=6, seed=0):
    """[trials, heads]. Some heads are steady and some noisy, so significance is not rank."""
    rng = np.random.default_rng(seed)
    heads = len(shape.heads)
    noise = rng.choice([0.01, 3.0], heads) * rng.normal(size=(trials, heads))
    return (rng.normal(size=heads) + noise).astype(np.float32)


def run_with_scores(path, shape, trial_scores, detector="locos", model="lab/tiny-model"):
    """A finished detection: a failed trial, then one that passed for each row of scores."""
    passed = [f"t{i}" for i in range(len(trial_scores))]
    info = ModelInfo(
        name=model,
        architecture="LlamaForCausalLM",
        dtype="float32",
        device="cpu",
        weights_hash="0",
        template_hash="0",
        query_heads=shape.query_heads,
        kv_heads=shape.kv_heads,
    )
    detection = Detection(
        detectors=[detector], trials=len(passed) + 1, passed=len(passed), forced=False
    )
    manifest = Manifest(
        seed=0, settings={}, model=info, data_hash="0", versions={}, detection=detection
    )
    run = Run(path, manifest)
    run.save_manifest()
    run.save_trials(_trial(name, name in passed) for name in ["failed", *passed])
    scores = Scores(detector, shape, *mean_interval(trial_scores, passed), len(passed))
    run.save_scores(scores, np.ascontiguousarray(trial_scores))
    return run


def _trial(name, passed):
    return TrialRecord(
        id=name,
        prompt="Yuki sings. Who sings?",
        answer="Yuki",
        output="Yuki" if passed else "Nobody",
        passed=passed,
        evidence=[(0, 11)],
        group=name,
        kind="literal",
        prompt_tokens=6,
        depth=0.0,
    )


def export_heads(run, format, detector, path, **options):
    """What ``locos export`` does, without the printing."""
    settings = ExportSettings.of(detector=detector, **options)
    return run_export(run, format, path, settings, {}, overwrite=False)
