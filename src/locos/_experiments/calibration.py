"""The means that stand in for ablated heads, for a model that has no run."""

from collections.abc import Iterable
from typing import Any

from locos._ablation import Ablation
from locos._errors import InputError
from locos._experiments.job import make_lab
from locos._experiments.material import Material
from locos._experiments.pilot import designs_of
from locos._model.ablation import Means
from locos._model.decoding.engine import Engine
from locos._probes.probe import Probe
from locos._progress import silent
from locos._run.work import Work
from locos._settings import DetectSettings


def calibration_means(
    engine: Engine, ablation: Ablation, tokenizer: Any, texts: Iterable[str] | None
) -> Means:
    material = Material.read(DetectSettings())
    lab = make_lab(engine, tokenizer, material, Work(), silent)
    encoder = lab.reader.encoder
    if texts is None:
        trials = material.calibration(encoder, designs_of(material.settings, []))
    else:
        listed = [texts] if isinstance(texts, str) else list(texts)
        if not listed or not all(listed):
            raise InputError("calibration needs at least one text, and no empty one.")
        probes = [
            Probe(f"calibration {i}", text, None, (), (), "") for i, text in enumerate(listed)
        ]
        trials = encoder.encode_all(probes)
    return lab.means(trials, ablation)
