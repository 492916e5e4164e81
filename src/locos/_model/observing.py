"""Observing attention: the weights of a few query rows, and what each position adds to a logit.

Fused kernels return no weights, so ``rebuild`` recomputes them for the rows of a ``Capture``. The
contribution phi projects a head's output on a *readout*: the direction in the residual stream that
raises the target token's logit. "raw" is the token's unembedding, "lens" passes that through a
tuned lens, "exact" through the model's norms and scales, and "total" is a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from locos._errors import InputError, UnsupportedModelError
from locos._model.attention import AttentionCall
from locos._model.edits import Edit, Masks, heads_by_masks, hidden_keys
from locos._model.kernels import attention_weights, explicit_mask
from locos._model.modules import (
    Layer,
    ModuleCall,
    first_tensor,
    fit_scale,
    hooked,
    recording,
    relative_error,
)
from locos._model.prefix_cache import Prefix, PrefixCache, chunk_size
from locos._model.structure import Structure, require_finite
from locos._text.batching import runs_within

# For a layer, the [rows, hidden] direction of each row's token.
Readout = Callable[[Layer], Tensor]

_SMALL_LOGIT = 2.0**-7
# A lens file may also hold numbers from its training, saved by either major version of NumPy.
_NUMPY_SCALARS: list[Any] = [np.dtype, *(type(np.dtype(code)) for code in ("f4", "f8", "i8"))]
_NUMPY_SCALARS += [
    (np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")
]


@dataclass
class Rows:
    """One text's captured attention rows in one layer. Column j is position j of that text."""

    layer: Layer
    alpha: Tensor  # [heads, rows, positions]; with sinks a row sums to less than 1
    _values: Tensor  # [KV heads, the last positions, Dv]
    # By readout, u W_O for each row and head, times the gate: [rows, heads, Dv].
    _directions: Mapping[str, Callable[[], Tensor]]
    _phi: dict[str, Tensor] = field(default_factory=dict)
    # u . b for a tuned lens's bias b, which the paper's authors add at each position: [rows, 1].
    lens_bias: Tensor | None = None

    def phi(self, readout: str = "raw") -> Tensor:
        """phi_j = alpha_j * (v_j . u W_O), shaped like alpha."""
        if readout not in self._phi:
            direction = self._directions[readout]().transpose(0, 1)
            written = _grouped_product(direction, self._values.mT)
            if readout == "lens" and self.lens_bias is not None:
                written = written + self.lens_bias.to(written)
            self._phi[readout] = self.alpha * _pad_left(written, self.alpha.shape[-1])
        return self._phi[readout]

    def output(self) -> Tensor:
        """alpha @ v: [rows, heads, Dv]."""
        visible = self.alpha[..., -self._values.shape[1] :]
        return _grouped_product(visible, self._values).transpose(0, 1)


@dataclass(frozen=True)
class Capture:
    """Rows to observe: ``tokens`` continue ``prefix``, and row i predicts ``targets[i]``."""

    prefix: Prefix
    tokens: Sequence[int]
    # May be empty if only attention weights are read, but then in all the captures of a call.
    targets: Sequence[int]
    # Called once for each attention layer, in order.
    read: Callable[[Rows], None] | None = None
    # For a gradient: its own objective, in place of the one that the captures share.
    objective: Callable[[Tensor, Sequence[int]], Tensor] | None = None

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.tokens)

    def edited(self, *edits: Edit) -> Capture:
        """The same rows, under these edits too."""
        return replace(self, prefix=self.prefix.edited(*edits))


def rebuild(
    layer: Layer,
    call: AttentionCall,
    rows: slice,
    length: int,
    directions: Mapping[str, Callable[[], Tensor]],
    part: slice = slice(None),
) -> Rows:
    """Recompute the weights of the call's ``rows``, or a ``part`` of them, under its edits.

    The rows end a text of ``length`` tokens.
    """
    tile = call.sequence_tile(rows, length)
    key = tile.of(call.key)[0].float()

    def weights(queries: Tensor, masks: Masks) -> Tensor:
        query = queries[0, :, rows].float()
        query, mask = query[:, part], explicit_mask(tile.mask, query[None], key[None])[0, :, part]
        products = _grouped_product(query, key.mT)
        masks = tuple(edited for edited in masks if edited.touches(tile))
        for hiding, heads in heads_by_masks(masks, layer).items() if masks else ():
            if hiding:
                hidden = hidden_keys(hiding, tile).flatten(0, -2)[part]
                mask = mask.expand_as(products).clone()
                mask[heads] = mask[heads].masked_fill(hidden, torch.finfo(mask.dtype).min)
        by_head = attention_weights(products, query.shape[-1], mask, call.options)
        return by_head.transpose(0, 1)[None]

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
    # A sliding cache has dropped the early keys; they get no attention.
    return torch.nn.functional.pad(tensor, (length - tensor.shape[-1], 0))


def groups(
    cache: PrefixCache, captures: Sequence[Capture], weight: int = 1
) -> Iterator[list[Capture]]:
    """Split the captures into forward calls. A row takes ``weight`` times the usual memory."""
    most_rows = chunk_size(cache.hook) // weight if cache.can_truncate else 0
    return runs_within(captures, lambda capture: len(capture.tokens), most_rows)


def slices(captures: Sequence[Capture]) -> list[slice]:
    """Each capture's rows in one call, counted from its end: the cache may rerun tokens first."""
    sizes = [len(capture.tokens) for capture in captures]
    bounds = accumulate(sizes, initial=-sum(sizes))
    return [slice(begin, end or None) for begin, end in pairwise(bounds)]


def run_rows(cache: PrefixCache, captures: Sequence[Capture]) -> tuple[list[Prefix], list[Tensor]]:
    """One forward call: the extended prefixes, and the logits that predict each one's targets."""
    kept = [len(capture.targets) for capture in captures]
    return cache.extend([c.prefix for c in captures], [c.tokens for c in captures], kept)


def logits_of(cache: PrefixCache, captures: Sequence[Capture]) -> Iterator[Tensor]:
    """As ``run_rows``, in as many calls as it takes, and without keeping the rows in the cache."""
    # Half the usual rows a call, since logits take more memory than other activations.
    for group in groups(cache, captures, weight=2):
        with cache.scratch():
            logits = run_rows(cache, group)[1]
        yield from logits


class CapturePass:
    """One forward call, which hands each capture its rows and checks them against the model's."""

    def __init__(
        self, structure: Structure, cache: PrefixCache, captures: Sequence[Capture]
    ) -> None:
        self._structure, self._cache, self._captures = structure, cache, captures
        self._layers = {layer.output.module: layer for layer in structure.layers}
        self._total = sum(len(capture.tokens) for capture in captures)
        self._readouts: dict[str, Readout] = {}
        self._call: AttentionCall | None = None
        # By layer, the error of alpha @ v. They stay on the device until the pass is over.
        self._errors: list[Tensor] = []

    def run(self, path: DirectPath | None, lens: list[Tensor] | None) -> float:
        if targets := [token for capture in self._captures for token in capture.targets]:
            self._set_readouts(torch.tensor(targets), path, lens)
        with (
            self._cache.hook.observing(partial(setattr, self, "_call")),
            # After the projection, since only then have all the edits of its input been made.
            hooked(self._layers, self._read_layer),
        ):
            logits = self._forward()
        errors = torch.stack([error.to(self._errors[0].device) for error in self._errors]).cpu()
        for layer, error in zip(self._structure.layers, errors, strict=True):
            require_finite(error, f"attention output of layer {layer.index}")
            if error > self._structure.tolerance:
                raise UnsupportedModelError(
                    f"In layer {layer.index}, softmax attention does not reproduce the model's "
                    f"attention output (relative error {error:.2g}): it has an unknown score "
                    "modifier."
                )
        require_finite(logits.max(), "logits")
        return float(errors.max())

    def _set_readouts(
        self, targets: Tensor, path: DirectPath | None, lens: list[Tensor] | None
    ) -> None:
        structure = self._structure
        unembedded = structure.matrix(structure.unembedding, targets)
        self._readouts["raw"] = lambda _: unembedded
        if lens is not None:
            # (I + A_l)^T u
            self._readouts["lens"] = lambda layer: (
                unembedded + unembedded @ lens[layer.index][:, :-1].to(unembedded)
            )
            self._lens_biases = [unembedded @ each[:, -1:].to(unembedded) for each in lens]
        if path is not None:
            # The final norm's size is known only after the last layer, so it takes a pass.
            with recording(path.norms) as calls:
                self._forward()
            self._readouts["exact"] = path.readout(unembedded, [self._trim(call) for call in calls])

    def _forward(self) -> Tensor:
        prefixes = [capture.prefix for capture in self._captures]
        chunks = [capture.tokens for capture in self._captures]
        _, logits = self._cache.extend(prefixes, chunks, [1] * len(chunks))
        return torch.cat(logits)

    def _trim(self, call: ModuleCall) -> ModuleCall:
        # The cache may rerun earlier tokens; ours are the last.
        given, result = (t.flatten(0, -2)[-self._total :] for t in (call.args[0], call.result))
        return replace(call, args=(given,), result=result)

    def _read_layer(self, projection: nn.Module, args: Any, *_: Any) -> None:
        layer, call = self._layers[projection], self._call
        assert call is not None
        gates = _output_gate(call, args[0])[-self._total :]
        weights = functools.cache(lambda: self._structure.matrix(projection).to(gates.device))

        @functools.cache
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
            if "lens" in self._readouts:
                captured.lens_bias = self._lens_biases[layer.index][rows]
            outputs.append(captured.output())
            if capture.read:
                capture.read(captured)
        expected = call.output[0, -self._total :].float()
        error = (torch.cat(outputs) - expected).norm() / expected.norm().clamp(min=1e-30)
        self._errors.append(error)


@dataclass(frozen=True)
class _Norm:
    """y = gain * centre(x) / size(x) + bias, which is linear in x once size(x) is frozen."""

    gain: Tensor
    bias: Tensor
    centres: bool

    @classmethod
    def probe(cls, call: ModuleCall, tolerance: float) -> _Norm:
        """Read a norm's parameters from its outputs on three inputs, then verify them."""
        x, y = _input_and_output(call)
        signs = torch.ones(x.shape[-1], device=x.device)
        signs[1::2] = -1
        inputs = torch.stack([0 * signs, 100 * signs, 100 * signs.abs()]).to(x.dtype)
        bias, signed, constant = call.module.forward(inputs[None])[0].float()
        gain = (signed - bias) * signs.to(bias)
        norm = cls(gain, bias, centres=bool((constant - bias).norm() < 0.5 * gain.norm()))
        rebuilt = norm._unscaled(x) * norm._scale(x, y) + bias
        if relative_error(rebuilt, y) > tolerance:
            raise _no_exact_form(f"{type(call.module).__name__} is no RMS or layer norm")
        return norm

    def pull_back(self, direction: Tensor, call: ModuleCall) -> Tensor:
        return self._centred(direction.to(self.gain) * self.gain) * self._scale(
            *_input_and_output(call)
        )

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def _unscaled(self, x: Tensor) -> Tensor:
        return self.gain * self._centred(_rows(x).to(self.gain))

    def _scale(self, x: Tensor, y: Tensor) -> Tensor:
        # Fitted, since every family keeps its epsilon somewhere else.
        unscaled = self._unscaled(x)
        product = (unscaled * (_rows(y).to(self.bias) - self.bias)).sum(-1, keepdim=True)
        return product / unscaled.square().sum(-1, keepdim=True).clamp(min=1e-30)


class DirectPath:
    """The linear path from each layer's attention output to the logits, before any soft-cap."""

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        if structure.ending.merges_streams:
            raise _no_exact_form("it has several residual streams")
        self._structure = structure
        norms = [structure.ending.norm, *(layer.post_norm for layer in structure.layers)]
        self.norms = {
            module: _Norm.probe(structure.calls[module], structure.tolerance)
            for module in norms
            if module is not None
        }
        self.logit_scale = self._logit_scale(model)
        self._multipliers = self._all_multipliers()

    def readout(self, unembedded: Tensor, calls: list[ModuleCall]) -> Readout:
        """``calls`` are the calls of ``norms`` on the rows in question."""
        by_norm = {call.module: call for call in calls}

        def before(norm: nn.Module | None, direction: Tensor) -> Tensor:
            if norm is None:
                return direction
            return self.norms[norm].pull_back(direction, by_norm[norm])

        final = before(self._structure.ending.norm, unembedded * self.logit_scale)
        return lambda layer: before(layer.post_norm, final * self._multipliers[layer.index])

    def _logit_scale(self, model: nn.Module) -> float:
        structure = self._structure
        last = [block for block in structure.blocks if block in structure.calls][-1]
        _, hidden = _input_and_output(structure.calls[structure.ending.norm or last])
        scale, _ = fit_scale(hidden, structure.input_of(structure.unembedding))
        # At a small logit a soft-cap has slope 1, and only the linear scale is left.
        with hooked([structure.unembedding], lambda *call: torch.full_like(call[-1], _SMALL_LOGIT)):
            logits = structure.calls[model].repeat().logits
        return scale * float(logits.median()) / _SMALL_LOGIT

    def _all_multipliers(self) -> dict[int, float]:
        """By layer, the factor from its attention's output to the end of the residual stream."""
        structure = self._structure
        branches = {layer.index: layer.post_norm or layer.attention for layer in structure.layers}
        multipliers, carried = {}, 1.0
        for index in reversed(range(structure.layers[0].index, len(structure.blocks))):
            block = structure.calls.get(structure.blocks[index])
            if block is None:
                continue
            # With its other parts' outputs zeroed, a block must give a * x + c * attention.
            kept, error = fit_scale(_input_and_output(block)[0], _silenced(block, None))
            if index in branches:
                branch = structure.calls[branches[index]]
                # At x = 0, since in 16 bits a large x would round away what is added to it.
                at_zero = block.with_input(torch.zeros_like(_input_and_output(block)[0]))
                multiplier, misfit = fit_scale(
                    _input_and_output(branch)[1], _silenced(at_zero, branch)
                )
                multipliers[index], error = multiplier * carried, max(error, misfit)
            if not (error <= structure.tolerance and kept):
                raise _no_exact_form(f"layer {index} does not simply add to the residual stream")
            carried *= kept
        return multipliers


def _silenced(block: ModuleCall, spared: ModuleCall | None) -> Tensor:
    """The block's output when each child returns 0, but ``spared`` returns its recorded result."""

    def silence(module: nn.Module, _args: Any, _kwargs: Any, result: Any) -> Any:
        if spared is not None and module is spared.module:
            return spared.result
        if isinstance(result, tuple):
            return (torch.zeros_like(result[0]), *result[1:])
        return torch.zeros_like(result)

    parts = [part for part in block.module.children() if not isinstance(part, nn.Dropout)]
    with hooked(parts, silence):
        left = first_tensor(block.repeat())
    assert left is not None
    return _rows(left)


def _input_and_output(call: ModuleCall) -> tuple[Tensor, Tensor]:
    assert call.input is not None and call.output is not None
    return call.input, call.output


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2).float()


def _no_exact_form(cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"locos-exact is not defined for this model: {cause}.")


def read_lens(path: Path) -> list[Tensor]:
    """For each layer, A_l with the bias b_l as one more column, from a lens's folder or file."""
    if path.is_dir():
        found = [*sorted(path.glob("*.safetensors")), *path.glob("translators.pt")]
        path = found[0] if found else path / "params.pt"
    if not path.is_file():
        raise InputError(f"There is no lens file {path}.")
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            with torch.serialization.safe_globals(_NUMPY_SCALARS):
                state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the lens {path}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged file can make the reader raise almost anything.
        raise InputError(
            f"{path} is not a plain file of tensors. A lens that holds code is never loaded; "
            "save its state dict as safetensors."
        ) from error
    try:
        translators = list(_translators(state.get("translators", state)))
    except (AttributeError, KeyError, RuntimeError, TypeError):
        translators = []
    if not translators or not all(weight.isfinite().all() for weight in translators):
        raise InputError(
            f"{path} holds no finite translators named 0.weight, 0.bias, 1.weight and so on, or "
            "as {layer: {A, b}}."
        )
    return translators


def _translators(state: Any) -> Iterator[Tensor]:
    named = {str(name).removeprefix("layer_translators."): item for name, item in state.items()}
    for layer in count():
        if entry := named.get(str(layer)):
            # This layout holds the whole matrix, I + A_l.
            weight, bias = entry["A"].float() - torch.eye(len(entry["A"])), entry["b"]
        elif (weight := named.get(f"{layer}.weight")) is not None:
            bias = named.get(f"{layer}.bias", torch.zeros(len(weight)))
        else:
            return
        yield torch.column_stack([weight.float(), bias.float()]).detach()


def require_fit(translators: list[Tensor], layers: int, hidden: int) -> None:
    """Refuse a lens that was made for a model of another size."""
    shapes = [tuple(each[:, :-1].shape) for each in translators]
    if shapes != [(hidden, hidden)] * layers:
        raise InputError(
            f"The lens has {len(translators)} translators of shape {shapes[0]}, "
            f"but the model needs {layers} of shape {(hidden, hidden)}."
        )
