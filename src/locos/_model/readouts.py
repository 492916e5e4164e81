"""Directions in the residual stream along which a head's output is read as a logit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from locos._errors import InputError, UnsupportedModelError
from locos._model.hooks import ModuleCall, first_tensor, fit_scale, hooked, relative_error
from locos._model.structure import Layer, Structure

# For a layer, the [rows, hidden] direction of each row's token.
Readout = Callable[[Layer], Tensor]

_SMALL_LOGIT = 2.0**-7


def through_lens(unembedded: Tensor, translators: list[Tensor]) -> Readout:
    """(I + A_l)^T u"""
    return lambda layer: unembedded + unembedded @ translators[layer.index].to(unembedded)


@dataclass(frozen=True)
class _Norm:
    """y = gain * centre(x) / size(x) + bias, which is linear in x once size(x) is frozen."""

    gain: Tensor
    bias: Tensor
    centres: bool

    @classmethod
    def probe(cls, step: ModuleCall, tolerance: float) -> "_Norm":
        x, y = _ends(step)
        signs = torch.ones(x.shape[-1], device=x.device)
        signs[1::2] = -1
        inputs = torch.stack([0 * signs, 100 * signs, 100 * signs.abs()]).to(x.dtype)
        bias, signed, constant = step.module.forward(inputs[None])[0].float()
        gain = (signed - bias) * signs.to(bias)
        norm = cls(gain, bias, centres=bool((constant - bias).norm() < 0.5 * gain.norm()))
        rebuilt = norm._unscaled(x) * norm._scale(x, y) + bias
        if relative_error(rebuilt, y) > tolerance:
            raise _no_exact_form(f"{type(step.module).__name__} is no RMS or layer norm")
        return norm

    def pull_back(self, direction: Tensor, step: ModuleCall) -> Tensor:
        return self._centred(direction.to(self.gain) * self.gain) * self._scale(*_ends(step))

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
            module: _Norm.probe(structure.steps[module], structure.tolerance)
            for module in norms
            if module is not None
        }
        self.logit_scale = self._logit_scale(model)
        self._multipliers = self._all_multipliers()

    def readout(self, unembedded: Tensor, steps: list[ModuleCall]) -> Readout:
        """``steps`` are the calls of ``norms`` on the rows in question."""
        calls = {step.module: step for step in steps}

        def before(norm: nn.Module | None, direction: Tensor) -> Tensor:
            return direction if norm is None else self.norms[norm].pull_back(direction, calls[norm])

        final = before(self._structure.ending.norm, unembedded * self.logit_scale)
        return lambda layer: before(layer.post_norm, final * self._multipliers[layer.index])

    def _logit_scale(self, model: nn.Module) -> float:
        structure = self._structure
        last = [block for block in structure.blocks if block in structure.steps][-1]
        _, hidden = _ends(structure.steps[structure.ending.norm or last])
        scale, _ = fit_scale(hidden, structure.input_of(structure.unembedding))
        # At a small logit a soft-cap has slope 1, and only the linear scale is left.
        with hooked([structure.unembedding], lambda *call: torch.full_like(call[-1], _SMALL_LOGIT)):
            logits = structure.steps[model].repeat().logits
        return scale * float(logits.median()) / _SMALL_LOGIT

    def _all_multipliers(self) -> dict[int, float]:
        """By layer, the factor from its attention's output to the end of the residual stream."""
        structure = self._structure
        branches = {layer.index: layer.post_norm or layer.attention for layer in structure.layers}
        multipliers, carried = {}, 1.0
        for index in reversed(range(structure.layers[0].index, len(structure.blocks))):
            block = structure.steps.get(structure.blocks[index])
            if block is None:
                continue
            # With its other parts silenced, a block must give a * x + c * attention.
            kept, error = fit_scale(_ends(block)[0], _silenced(block, None))
            if index in branches:
                branch = structure.steps[branches[index]]
                multiplier, misfit = fit_scale(_ends(branch)[1], _silenced(_at_zero(block), branch))
                multipliers[index], error = multiplier * carried, max(error, misfit)
            if not (error <= structure.tolerance and kept):
                raise _no_exact_form(f"layer {index} does not simply add to the residual stream")
            carried *= kept
        return multipliers


def _at_zero(block: ModuleCall) -> ModuleCall:
    """The same call with x = 0: in 16 bits, a large x would round away what is added to it."""
    x, _ = _ends(block)

    def zeroed(argument: Any) -> Any:
        return torch.zeros_like(x) if argument is x else argument

    kwargs = {name: zeroed(argument) for name, argument in block.kwargs.items()}
    return replace(block, args=tuple(map(zeroed, block.args)), kwargs=kwargs)


def _silenced(block: ModuleCall, spared: ModuleCall | None) -> Tensor:
    """The block's output when its parts give 0, but for one, which gives what it gave."""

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


def _ends(step: ModuleCall) -> tuple[Tensor, Tensor]:
    assert step.input is not None and step.output is not None
    return step.input, step.output


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2).float()


def _no_exact_form(cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"locos-exact is not defined for this model: {cause}.")


def read_lens(path: Path) -> list[Tensor]:
    """A_l for each layer, from a tuned-lens folder, its params.pt, or the same as safetensors."""
    if path.is_dir():
        path = next(iter(sorted(path.glob("*.safetensors"))), path / "params.pt")
    if not path.is_file():
        raise InputError(f"There is no lens file {path}.")
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the lens {path}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged file can make the reader raise almost anything.
        raise InputError(
            f"{path} is not a plain file of tensors. A lens that holds code is never loaded; "
            "save its state dict as safetensors."
        ) from error
    named = state if isinstance(state, dict) else {}
    named = {str(name).removeprefix("layer_translators."): item for name, item in named.items()}
    translators: list[Tensor] = []
    while isinstance(weight := named.get(f"{len(translators)}.weight"), Tensor):
        translators.append(weight.float())
    if not translators or not all(weight.isfinite().all() for weight in translators):
        raise InputError(f"{path} holds no finite translators named 0.weight, 1.weight and so on.")
    return translators


def require_fit(translators: list[Tensor], layers: int, hidden: int) -> None:
    if len(translators) != layers or any(a.shape != (hidden, hidden) for a in translators):
        raise InputError(
            f"The lens has {len(translators)} translators of shape {tuple(translators[0].shape)}, "
            f"but the model needs {layers} of shape {(hidden, hidden)}."
        )
