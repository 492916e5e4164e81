"""Working on a model's modules from outside: hooking them, recording their calls, and reading
their weights, however those are stored.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_IDENTITY_ROWS = 1024
# Basis vectors are scaled by this, so that a low-precision bias does not round the weights away.
_BASIS_SCALE = 16.0


@dataclass(frozen=True)
class ModuleCall:
    """One finished call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def input(self) -> Tensor | None:
        return first_tensor((*self.args, *self.kwargs.values()))

    @property
    def output(self) -> Tensor | None:
        return first_tensor(self.result)

    def repeat(self) -> Any:
        return self.module(*self.args, **self.kwargs)

    def with_input(self, new: Tensor) -> "ModuleCall":
        """The same call on another input, to ``repeat``."""
        args = tuple(new if value is self.input else value for value in self.args)
        kwargs = {name: new if x is self.input else x for name, x in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)


@contextmanager
def hooked(
    modules: Iterable[nn.Module], hook: Callable[..., Any], *, before: bool = False
) -> Iterator[None]:
    """``hook(module, args, kwargs[, result])`` on each module, for the length of the block."""
    with ExitStack() as handles:
        for module in modules:
            register = module.register_forward_pre_hook if before else module.register_forward_hook
            handles.callback(register(hook, with_kwargs=True).remove)
        yield


@contextmanager
def replaced(module: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on this instance, for the length of the block."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        # An attribute that was there keeps its place, since a fingerprint depends on the order.
        own.update(before)
        if not before:
            own.pop(name, None)


@contextmanager
def recording(modules: Iterable[nn.Module]) -> Iterator[list[ModuleCall]]:
    """Collect the modules' calls in the block, in the order in which they finish."""
    calls: list[ModuleCall] = []
    with hooked(modules, lambda *call: calls.append(ModuleCall(*call))):
        yield calls


@dataclass(frozen=True)
class HookPoint:
    """A module's input or output in which each head has its own channels."""

    module: nn.Module
    heads: int
    width: int
    # Channels from one head to the next. It exceeds ``width`` in a fused projection.
    stride: int
    is_input: bool = False
    # The axis that already separates the heads, if one does.
    head_axis: int | None = None

    def by_head(self, tensor: Tensor) -> Tensor:
        """A [batch, tokens, heads, width] view."""
        if self.head_axis is not None:
            return tensor.movedim(self.head_axis, 2)
        columns = tensor[..., : self.heads * self.stride]
        return columns.unflatten(-1, (self.heads, self.stride))[..., : self.width]

    def visiting(self, *visits: Callable[[Tensor], None]) -> AbstractContextManager[None]:
        """Let each visitor in turn read or overwrite the by-head view, on every call."""

        def edit(tensor: Tensor) -> Tensor:
            tensor = tensor.clone()
            for visit in visits:
                visit(self.by_head(tensor))
            return tensor

        def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (edit(args[0]), *args[1:]), kwargs

        if self.is_input:
            return hooked([self.module], on_input, before=True)
        return hooked([self.module], lambda _module, _args, _kwargs, result: edit(result))


@dataclass(frozen=True)
class Layer:
    """A decoder layer with softmax attention, and the points at which its heads can be hooked."""

    index: int
    block: nn.Module
    attention: nn.Module
    heads: int
    kv_heads: int
    # Bytes of key and value that one KV head holds for one token.
    kv_bytes: int
    output: HookPoint  # the input of the output projection
    query: HookPoint | None  # see ``structure.find_query_hook_points``
    raw_query: HookPoint | None
    # The norm between attention and the residual stream (Gemma, OLMo-2).
    post_norm: nn.Module | None
    features: tuple[str, ...]

    @property
    def is_checkpointed(self) -> bool:
        return self.block.training and getattr(self.block, "gradient_checkpointing", False)


def first_tensor(value: Any) -> Tensor | None:
    values = value if isinstance(value, tuple | list) else (value,)
    return next((item for item in values if isinstance(item, Tensor)), None)


def is_from(function: Any, packages: str | tuple[str, ...]) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(packages)


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def same(a: Tensor | None, b: Tensor | None) -> bool:
    """Equal values, whatever the view, dtype and device."""
    if a is None or b is None or a.numel() != b.numel():
        return False
    return torch.equal(a.flatten().float().cpu(), b.flatten().float().cpu())


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.flatten().float().cpu(), expected.flatten().float().cpu()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def fit_scale(x: Tensor, y: Tensor) -> tuple[float, float]:
    """The least-squares c in c * x = y, and the relative error that remains."""
    if x.numel() != y.numel():
        return 0.0, 1.0
    x, y = x.flatten().cpu().double(), y.flatten().cpu().double()
    scale = float(x @ y / (x @ x)) if x.any() else 1.0
    return scale, relative_error(scale * x, y)


def sample_tokens(model: Any, count: int, seed: int = 0) -> list[int]:
    """Arbitrary ordinary tokens: special ones cluster at both ends of a vocabulary."""
    size = model.config.get_text_config(decoder=True).vocab_size
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(size // 16, max(size // 2, 2), (count,), generator=generator).tolist()


def _reference_counted(
    setting: Callable[[], AbstractContextManager[Any]],
) -> Callable[[], AbstractContextManager[None]]:
    """Share a global setting among threads: the first to enter sets it, the last restores it."""
    lock, undo, users = Lock(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return shared


@_reference_counted
def uncompiled() -> AbstractContextManager[Any]:
    """Turn off torch.compile, since compiled code ignores hooks that are added later."""
    return torch.compiler.set_stance("force_eager")


@_reference_counted
def without_cudnn_attention() -> AbstractContextManager[Any]:
    """cuDNN builds a plan for each new shape, and every decode step has a new shape."""
    undo, cuda = ExitStack(), torch.backends.cuda
    undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    cuda.enable_cudnn_sdp(enabled=False)
    return undo


def is_plain_linear(module: nn.Module) -> bool:
    """Whether ``.weight`` is the matrix that it applies: no packing, scale or adapter."""
    return _has_matrix(module) and not _is_simulated(module)


def is_quantised(module: nn.Module) -> bool:
    """Whether it is a projection that stores its weights, or rounds its input, in few bits."""
    is_adapter = any(map(is_plain_linear, module.children()))
    return hasattr(module, "in_features") and not is_adapter and not is_plain_linear(module)


def weight_matrix(module: nn.Module, like: Tensor, rows: Tensor | None = None) -> Tensor:
    """The fp32 [out, in] matrix, or some of its rows. ``like`` is a sample input."""
    pick = slice(None) if rows is None else rows.cpu()
    if _has_matrix(module):
        with align_module_device(module):
            weight: Tensor = module.weight  # type: ignore[assignment]
            return (weight.T if isinstance(module, Conv1D) else weight)[pick].float()
    # Quantised or adapted: see what it does to each basis vector. forward() fires no hooks.
    width = like.shape[-1]
    offset = bias_vector(module, like)[pick]
    columns = []
    for indices in torch.arange(width, device=like.device).split(_IDENTITY_ROWS):
        basis = nn.functional.one_hot(indices, width).to(like.dtype) * _BASIS_SCALE
        columns.append((module.forward(basis[None])[0][:, pick].float() - offset) / _BASIS_SCALE)
    return torch.cat(columns).T


def bias_vector(module: nn.Module, like: Tensor) -> Tensor:
    return module.forward(like.new_zeros(1, 1, like.shape[-1]))[0, 0].float()


def straight_through(model: nn.Module) -> AbstractContextManager[None]:
    """The straight-through estimator, for quantised projections whose rounding stops gradients."""

    def attach(module: nn.Module, args: Any, _kwargs: Any, output: Tensor) -> Tensor | None:
        is_wanted = torch.is_grad_enabled() and args[0].requires_grad
        if is_wanted and (_is_simulated(module) or not output.requires_grad):
            return _StraightThrough.apply(args[0], output.detach(), module)
        return None

    return hooked(filter(is_quantised, model.modules()), attach)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, output: Tensor, module: nn.Module) -> Tensor:
        context.module, context.like = module, inputs.new_empty(0, inputs.shape[-1])
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        weights = weight_matrix(context.module, context.like).to(gradients[0])
        return (gradients[0] @ weights).to(context.like), None, None


def _has_matrix(module: nn.Module) -> bool:
    if type(module) not in (nn.Linear, Conv1D):
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def _is_simulated(module: nn.Module) -> bool:
    """compressed-tensors keeps an nn.Linear with unpacked weights, and rounds in its forward."""
    return hasattr(module, "quantization_scheme")
