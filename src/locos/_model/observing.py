"""Rebuilding the attention weights of a few rows, and what each position adds to a logit."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from locos._errors import UnsupportedModelError
from locos._model.attention import AttentionCall
from locos._model.edits import Edit, Masks, heads_by_masks, hidden_keys
from locos._model.engine import Engine
from locos._model.hooks import ModuleCall, hooked, recording
from locos._model.kernels import attention_weights, explicit_mask
from locos._model.prefix_cache import Prefix, PrefixCache, chunk_size
from locos._model.readouts import Readout, through_lens
from locos._model.structure import Layer, require_finite


@dataclass
class Rows:
    """One text's captured attention rows in one layer. Column j is position j of that text."""

    layer: Layer
    alpha: Tensor  # [heads, rows, positions]; with sinks a row sums to less than 1
    _values: Tensor  # [KV heads, the last positions, Dv]
    # By readout, u W_O for each row and head, times the gate: [rows, heads, Dv].
    _directions: Mapping[str, Callable[[], Tensor]]
    _phi: dict[str, Tensor] = field(default_factory=dict)

    def phi(self, readout: str = "raw") -> Tensor:
        """phi_j = alpha_j * (v_j . u W_O), shaped like alpha."""
        if readout not in self._phi:
            direction = self._directions[readout]().transpose(0, 1)
            written = _grouped_product(direction, self._values.mT)
            self._phi[readout] = self.alpha * _pad_left(written, self.alpha.shape[-1])
        return self._phi[readout]

    def output(self) -> Tensor:
        """alpha @ v: [rows, heads, Dv]."""
        visible = self.alpha[..., -self._values.shape[1] :]
        return _grouped_product(visible, self._values).transpose(0, 1)


def rebuild(
    layer: Layer,
    call: AttentionCall,
    rows: slice,
    length: int,
    directions: Mapping[str, Callable[[], Tensor]],
    part: slice = slice(None),
) -> Rows:
    """A ``part`` of the call's ``rows``, which end a text of ``length`` tokens, as edited."""
    tile = call.text(rows, length)
    key = tile.of(call.key)[0].float()

    def weights(queries: Tensor, masks: Masks) -> Tensor:
        query = queries[0, :, rows].float()
        query, mask = query[:, part], explicit_mask(tile.mask, query[None], key[None])[0, :, part]
        products = _grouped_product(query, key.mT)
        for own, heads in heads_by_masks(masks, layer).items() if masks else ():
            if own:
                hidden = hidden_keys(own, tile).flatten(0, -2)[part]
                mask = mask.expand_as(products).clone()
                mask[heads] = mask[heads].masked_fill(hidden, torch.finfo(mask.dtype).min)
        return attention_weights(products, query.shape[-1], mask, call.options).transpose(0, 1)[
            None
        ]

    if call.edits is None:
        alpha = weights(call.query, ())
    else:
        alpha = call.edits.attention(layer.index, call.query, weights, lambda x: x[rows][part])
    alpha = _pad_left(alpha[0].transpose(0, 1), length)
    return Rows(layer, alpha, tile.of(call.value)[0].float(), directions)


def _output_gate(call: AttentionCall, projected: Tensor) -> Tensor:
    """The per-channel factor between attention and its projection: [rows, heads, Dv]."""
    attended = call.output[0].float()
    projected = projected.reshape(attended.shape).to(attended)
    return torch.where(attended == 0, 1.0, projected / attended)


def _grouped_product(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """[H, R, X] @ [KV, X, Y] -> [H, R, Y], without repeating the KV heads."""
    heads, rows, width = per_head.shape
    return (per_head.reshape(len(per_kv_head), -1, width) @ per_kv_head).view(heads, rows, -1)


def _pad_left(tensor: Tensor, length: int) -> Tensor:
    # A sliding cache has dropped the early keys; no attention falls on them.
    return torch.nn.functional.pad(tensor, (length - tensor.shape[-1], 0))


@dataclass(frozen=True)
class Capture:
    """Rows to observe: ``fed`` continues ``branch``, and row i is read towards ``targets[i]``."""

    branch: Prefix
    fed: Sequence[int]
    # Empty, in all the watches of a call, if only the attention weights are read.
    targets: Sequence[int]
    # Called once for each attention layer, in order.
    read: Callable[[Rows], None] | None = None

    @property
    def length(self) -> int:
        return len(self.branch) + len(self.fed)

    def edited(self, *edits: Edit) -> "Capture":
        """The same rows, under these edits too."""
        return replace(self, branch=self.branch.edited(*edits))


def observe(
    engine: Engine,
    store: PrefixCache,
    captures: Sequence[Capture],
    readouts: Collection[str] = (),
    lens: list[Tensor] | None = None,
) -> float:
    """Hand each watch its rows. Returns the worst error of alpha @ v against the model's own.

    The readout "raw" is always there, "lens" with a lens, and "exact" when it is asked for.
    """
    errors = (_Pass(engine, store, group).run(readouts, lens) for group in groups(store, captures))
    return max(errors, default=0.0)


def groups(
    store: PrefixCache, captures: Sequence[Capture], weight: int = 1
) -> Iterator[list[Capture]]:
    """As many as one forward call takes, if a row needs the memory of ``weight`` plain ones."""
    most_rows = chunk_size(store.hook) // weight if store.cuts_back else 0
    group: list[Capture] = []
    for capture in captures:
        if group and sum(len(each.fed) for each in [*group, capture]) > most_rows:
            yield group
            group = []
        group.append(capture)
    if group:
        yield group


def slices(captures: Sequence[Capture]) -> list[slice]:
    """Each watch's rows in one call. They count from its end, as a store may run others first."""
    sizes = [len(capture.fed) for capture in captures]
    bounds = accumulate(sizes, initial=-sum(sizes))
    return [slice(begin, end or None) for begin, end in pairwise(bounds)]


def run_rows(store: PrefixCache, captures: Sequence[Capture]) -> tuple[list[Prefix], list[Tensor]]:
    """In one forward call: the longer texts, and the logits that predict each watch's targets."""
    kept = [len(capture.targets) for capture in captures]
    return store.extend([w.branch for w in captures], [w.fed for w in captures], kept)


class _Pass:
    """One forward call over some watches."""

    def __init__(self, engine: Engine, store: PrefixCache, captures: Sequence[Capture]) -> None:
        self._engine, self._store, self._captures = engine, store, captures
        self._layers = {layer.output.module: layer for layer in engine.structure.layers}
        self._total = sum(len(capture.fed) for capture in captures)
        self._readouts: dict[str, Readout] = {}
        self._call: AttentionCall | None = None
        # By layer, the error of alpha @ v. They stay on the device until the pass is over.
        self._errors: list[Tensor] = []

    def run(self, readouts: Collection[str], lens: list[Tensor] | None) -> float:
        if targets := [token for capture in self._captures for token in capture.targets]:
            self._aim(torch.tensor(targets), readouts, lens)
        with (
            self._engine.hook.observing(partial(setattr, self, "_call")),
            # After the projection, since only then have all the edits of its input been made.
            hooked(self._layers, self._read_layer),
        ):
            logits = self._forward()
        errors = torch.stack([error.to(self._errors[0].device) for error in self._errors]).cpu()
        for layer, error in zip(self._engine.structure.layers, errors, strict=True):
            require_finite(error, f"attention output of layer {layer.index}")
            if error > self._engine.structure.tolerance:
                raise UnsupportedModelError(
                    f"In layer {layer.index}, softmax attention does not reproduce the model's "
                    f"attention output (relative error {error:.2g}): it has an unknown score "
                    "modifier."
                )
        require_finite(logits.max(), "logits")
        return float(errors.max())

    def _aim(self, targets: Tensor, readouts: Collection[str], lens: list[Tensor] | None) -> None:
        structure = self._engine.structure
        unembedded = structure.matrix(structure.unembedding, targets)
        self._readouts["raw"] = lambda _: unembedded
        if lens is not None:
            self._readouts["lens"] = through_lens(unembedded, lens)
        if "exact" in readouts:
            # The final norm's size is known only after the last layer, so it takes a pass.
            path = self._engine.direct_path
            with recording(path.norms) as steps:
                self._forward()
            self._readouts["exact"] = path.readout(unembedded, [self._trim(s) for s in steps])

    def _forward(self) -> Tensor:
        branches = [capture.branch for capture in self._captures]
        chunks = [capture.fed for capture in self._captures]
        _, logits = self._store.extend(branches, chunks, [1] * len(chunks))
        return torch.cat(logits)

    def _trim(self, step: ModuleCall) -> ModuleCall:
        # A store may run earlier tokens again; ours are the last.
        given, result = (t.flatten(0, -2)[-self._total :] for t in (step.args[0], step.result))
        return replace(step, args=(given,), result=result)

    def _read_layer(self, projection: nn.Module, args: Any, *_: Any) -> None:
        layer, call = self._layers[projection], self._call
        assert call is not None
        gates = _output_gate(call, args[0])[-self._total :]
        weights = cache(lambda: self._engine.structure.matrix(projection).to(gates.device))

        @cache
        def direction(name: str) -> Tensor:
            # Contracting u with W_O first means that no per-position residual vector exists.
            pulled = self._readouts[name](layer).to(gates.device) @ weights()
            return pulled.view_as(gates) * gates

        def part(name: str, rows: slice) -> Tensor:
            return direction(name)[rows]

        outputs = []
        for capture, rows in zip(self._captures, slices(self._captures), strict=True):
            directions = {name: partial(part, name, rows) for name in self._readouts}
            captured = rebuild(layer, call, rows, capture.length, directions)
            outputs.append(captured.output())
            if capture.read:
                capture.read(captured)
        own = call.output[0, -self._total :].float()
        self._errors.append((torch.cat(outputs) - own).norm() / own.norm().clamp(min=1e-30))
