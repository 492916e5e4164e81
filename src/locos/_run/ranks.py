"""The processes that torchrun started for one command. Each runs all of it, on its own share."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from typing import TypeVar

import torch
from torch import distributed

T = TypeVar("T")

# A process waits this long for the slowest. If one dies, torchrun ends the others.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone writes results and prints."""
        return self.rank == 0

    def share(self, units: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        """A stretch of about equal cost for each process, so that neighbours stay together."""
        costs = [cost(unit) for unit in units]
        middles = (end - own / 2 for end, own in zip(accumulate(costs), costs, strict=True))
        each = sum(costs) / self.size
        return [unit for unit, at in zip(units, middles, strict=True) if at // each == self.rank]

    def gather(self, own: bytes) -> list[bytes]:
        """Every process's bytes, once all have got here. torch's own helper would unpickle."""
        if self.size == 1:
            return [own]
        sizes = [torch.tensor(0) for _ in range(self.size)]
        distributed.all_gather(sizes, torch.tensor(len(own)))
        padded = bytearray(own.ljust(int(torch.stack(sizes).max()) + 1))
        sent = torch.frombuffer(padded, dtype=torch.uint8)
        every = [torch.empty_like(sent) for _ in sizes]
        distributed.all_gather(every, sent)
        return [part[:size].numpy().tobytes() for part, size in zip(every, sizes, strict=True)]

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()


@contextmanager
def joined() -> Iterator[Ranks]:
    """Under torchrun, its processes; otherwise just this one."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Ranks()
        return
    _take_own_gpus(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    # Only small records travel, so gloo serves GPUs too.
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def _take_own_gpus(place: int, processes: int) -> None:
    """Divide a machine's GPUs among its processes. One that gets several spreads its model."""
    count = torch.cuda.device_count()
    if not count:
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else list(map(str, range(count)))
    first, each = place * count // processes, max(count // processes, 1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[first : first + each])
