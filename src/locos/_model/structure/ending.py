"""What lies between a model's last block and its unembedding."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from locos._errors import UnsupportedModelError
from locos._model.structure.tracing import Step, fit_scale, hooked, is_norm, recording, same


@dataclass(frozen=True)
class Ending:
    norm: nn.Module | None
    # Several residual streams are weighted and summed, channel by channel (hyper-connections).
    merges_streams: bool = False


def find_ending(
    trace: list[Step], last_block: Step, unembedding: Step | None, tolerance: float
) -> Ending:
    """Refuses unless a channel of the residual stream is that channel of the unembedding."""
    if unembedding is not None and unembedding.input is not None:
        norms = [s for s in trace if is_norm(s.module) and same(s.input, last_block.output)]
        final = norms[-1] if norms else last_block
        if final.output is not None and fit_scale(final.output, unembedding.input)[1] <= tolerance:
            return Ending(final.module if norms else None)
        if _merges_streams(trace[-1], last_block, unembedding):
            return Ending(None, merges_streams=True)
    raise UnsupportedModelError(
        "More than a norm lies between its last layer and its unembedding, so a head has no "
        "direct path to the logits."
    )


def _merges_streams(model: Step, last_block: Step, unembedding: Step) -> bool:
    """Zero some channels in every stream: do just those reach the unembedding as 0?"""
    streams, merged = last_block.output, unembedding.input
    assert streams is not None and merged is not None
    count, left = divmod(streams.numel(), merged.numel())
    if count < 2 or left:
        return False
    zeroed = merged[(0,) * (merged.ndim - 1)] > 0  # An irregular pattern, about half of them.
    rest = streams.reshape(-1, len(zeroed)).masked_fill(zeroed.to(streams.device), 0)
    result: Any = rest.view_as(streams)
    if isinstance(last_block.result, tuple):
        result = (result, *last_block.result[1:])
    with hooked([last_block.module], lambda *_: result), recording([unembedding.module]) as steps:
        model.repeat()
    reached = steps[0].input
    assert reached is not None
    return bool(zeroed.any()) and same(reached.flatten(0, -2).any(0), ~zeroed)
