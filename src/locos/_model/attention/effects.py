"""Reading tapped rows by their first-order effect on an answer, through every later layer."""

from collections.abc import Sequence

import torch

from locos._model.attention.gates import Gate, gate_gradients
from locos._model.attention.observing import Watch, rows_of
from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Store

# It adds to each head's output, and stands at 0: its gradient is that of the output itself.
_SHIFT = Gate(
    setting=lambda crossing: torch.zeros_like(crossing.call.output[0]),
    output=lambda crossing, shift: crossing.call.output + shift,
)


def observe_effects(
    engine: Engine, store: Store, watches: Sequence[Watch], most_rows: int = 1 << 30
) -> None:
    """As ``observe``, with the readout "total": the gradient of the targets' mean log-odds.

    Here the targets belong to a watch's last rows, and it reads ``most_rows`` at a time.
    """
    for at, slope in gate_gradients(engine, store, watches, _SHIFT):
        for watch, rows in at.watches:
            for first in range(0, len(watch.fed), most_rows):
                part = slice(first, first + most_rows)
                total = {"total": slope[rows][part].float}
                watch.read(rows_of(watch, at.layer, at.call, rows, total, part))
