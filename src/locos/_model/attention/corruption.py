"""A prompt whose needle is overwritten, beside the heads' outputs on the prompt as it was."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from locos._model.attention.gradients import head_gradients
from locos._model.attention.patching import Patcher
from locos._model.decoding.engine import Engine


class Corruption:
    def __init__(
        self, engine: Engine, tokens: Sequence[int], needle: Sequence[int], blank: int, gold: int
    ) -> None:
        self.gold = gold
        # Before the needle the two runs are the same, so only the rows from it on can matter.
        self._engine, self._first, hidden = engine, needle[0], set(needle)
        self._tokens = [blank if at in hidden else token for at, token in enumerate(tokens)]
        self._patcher: Patcher | None = Patcher(engine, tokens[: self._first])
        self._clean = self._patcher.outputs(tokens[self._first :])

    def each_head_restored(self) -> Iterator[Tensor]:
        """The last row's logits: as they are, then with each head in turn made clean."""
        patcher = self._patcher or Patcher(self._engine, self._tokens[: self._first])
        return patcher.each_head_restored(self._tokens[self._first :], self._clean)

    def gradients(
        self, metric: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For some rows of a layer: its number, its clean and corrupt outputs, and the gradient."""
        self._patcher = None  # Its cache is not needed beside the gradients' own.
        for part in head_gradients(self._engine, self._tokens, metric, self._first):
            layers = zip(self._clean, part.outputs, part.slopes, strict=True)
            for layer, (clean, corrupt, slope) in enumerate(layers):
                rows = clean[part.first - self._first :][: len(corrupt)].to(corrupt.device)
                yield layer, rows.float(), corrupt.float(), slope.float()
