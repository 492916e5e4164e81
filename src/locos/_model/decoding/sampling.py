"""Drawing the next token, the same on every device and in every batch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int
    # 0 is no limit.
    top_k: int = 0

    def draw(self, logits: Tensor, step: int) -> int:
        scores = logits.cpu()[None] / self.temperature
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        generator = torch.Generator().manual_seed(self.seed + step)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=generator))
