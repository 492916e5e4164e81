"""Choosing the next token of many replies at once, each by its own seed alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from locos._model.structure.anatomy import require_finite

_DRAWS = 1 << 21


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int
    # 0 is no limit.
    top_k: int = 0


def choose(logits: Tensor, samplings: Sequence[Sampling | None], steps: Sequence[int]) -> list[int]:
    """Row i's token at step ``steps[i]`` of its reply; None is greedy. The host waits once."""
    best, tokens = logits.max(-1)
    alike: dict[Sampling, list[tuple[int, int]]] = {}
    for row, (sampling, step) in enumerate(zip(samplings, steps, strict=True)):
        if sampling:
            draw = random.Random(f"{sampling.seed} {step}").randrange(_DRAWS)
            alike.setdefault(replace(sampling, seed=0), []).append((row, draw))
    for sampling, pairs in alike.items():
        rows, draws = torch.tensor(pairs).to(logits.device).T
        tokens[rows] = _sample(logits[rows] / sampling.temperature, sampling, draws)
    chosen = tokens.masked_fill(~best.isfinite(), -1).tolist()
    if min(chosen) < 0:
        require_finite(best, "logits")
    return chosen


def _sample(scores: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """The best token once Gumbel noise is added is a draw from the softmax."""
    size = scores.shape[-1]
    noise = _gumbel_noise(size, scores.device)
    if not sampling.top_k and sampling.top_p >= 1:
        return (scores + noise.unfold(0, size, 1)[draws]).max(-1).indices
    scores, tokens = scores.topk(min(sampling.top_k or size, size))
    chances = scores.softmax(-1)
    scores = scores.masked_fill(chances.cumsum(-1) - chances > sampling.top_p, -torch.inf)
    return tokens.gather(-1, (scores + noise[draws[:, None] + tokens]).argmax(-1, True))[:, 0]


@lru_cache(maxsize=1)
def _gumbel_noise(size: int, device: torch.device) -> Tensor:
    """A draw takes a stretch of this. Each kind of device has a generator of its own."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(_DRAWS + size, generator=generator, dtype=torch.float64)
    return uniform.log_().neg_().log_().neg_().float().to(device)
