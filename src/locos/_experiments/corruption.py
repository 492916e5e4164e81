"""The detectors that corrupt the needle and ask which head's clean output restores the answer."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from locos._model.attention.gradients import head_gradients
from locos._model.attention.patching import Patcher
from locos._model.decoding.engine import Engine
from locos._trials.encoding import Trial


def causal_scores(
    engine: Engine, tokenizer: Any, trial: Trial, detectors: Collection[str]
) -> dict[str, Tensor]:
    """`patching` and `atp`, as far as they are among ``detectors``."""
    stop = tokenizer.encode(".", add_special_tokens=False)[-1]
    needle, first = set(trial.needle), trial.needle[0]
    corrupt = [stop if at in needle else token for at, token in enumerate(trial.tokens)]
    # Before the needle the two runs are the same, so only the rows from it on can matter.
    patcher = Patcher(engine, trial.tokens[:first])
    clean = patcher.outputs(trial.tokens[first:])
    found = {}
    if "patching" in detectors:
        found["patching"] = patching(patcher, corrupt[first:], clean, trial.gold[0])
    del patcher  # Its cache is not needed beside the gradients' own.
    if "atp" in detectors:
        found["atp"] = atp(engine, corrupt, first, clean, trial.gold[0])
    return found


def patching(patcher: Patcher, corrupt: list[int], clean: list[Tensor], gold: int) -> Tensor:
    """The gain in logit(gold) - logit(rival) from restoring one head at all positions."""
    runs = patcher.each_head_restored(corrupt, clean)
    unpatched = next(runs)
    rival = _rival(unpatched, gold)
    margins = torch.stack([logits[gold] - logits[rival] for logits in runs])
    return (margins - (unpatched[gold] - unpatched[rival])).cpu()


def atp(engine: Engine, corrupt: list[int], first: int, clean: list[Tensor], gold: int) -> Tensor:
    """(z_clean - z_corrupt) . d margin / dz, with the gradient taken in the corrupt run."""

    def margin(logits: Tensor) -> Tensor:
        return logits[-1, gold] - logits[-1, _rival(logits[-1], gold)]

    totals = [torch.zeros(layer.heads) for layer in engine.anatomy.layers]
    for part in head_gradients(engine, corrupt, margin, first):
        for total, restored, z, slope in zip(totals, clean, part.outputs, part.slopes, strict=True):
            rows = restored[part.first - first :][: len(z)].to(z.device)
            total.add_(((rows.float() - z.float()) * slope.float()).sum((0, 2)).cpu())
    return torch.cat(totals)


def _rival(logits: Tensor, gold: int) -> int:
    """The corrupt run's best token other than the gold."""
    best, second = logits.topk(2).indices.tolist()
    return int(second if best == gold else best)
