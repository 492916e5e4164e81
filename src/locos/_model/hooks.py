"""Temporary hooks and settings on a model, and comparing the module calls that they record."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Lock, get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from locos._errors import InputError

_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
# By model, its open block and that block's thread; and the blocks around the running code.
_OWNERS: WeakKeyDictionary[nn.Module, tuple[int, object]] = WeakKeyDictionary()
_ENCLOSING = ContextVar[frozenset[object]]("enclosing", default=frozenset())
# In seconds. The thread that holds a model may itself be waiting for this one.
_PATIENCE = 300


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


@contextmanager
def hooked(
    modules: Iterable[nn.Module], hook: Callable[..., Any], *, before: bool = False
) -> Iterator[None]:
    """``hook(module, args, kwargs[, result])`` on each module, for the length of the block."""
    handles = []
    try:
        for module in modules:
            register = module.register_forward_pre_hook if before else module.register_forward_hook
            handles.append(register(hook, with_kwargs=True))
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """An attribute of this module alone, for the length of the block."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


@contextmanager
def recording(modules: Iterable[nn.Module]) -> Iterator[list[ModuleCall]]:
    steps: list[ModuleCall] = []
    with hooked(modules, lambda *call: steps.append(ModuleCall(*call))):
        yield steps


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
    """The c that makes c x closest to y, and the error left."""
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


@contextmanager
def holding(model: nn.Module) -> Iterator[None]:
    """A block changes the model for everyone, so blocks that are not nested take turns."""
    lock, owner = _LOCKS.setdefault(model, Lock()), _OWNERS.get(model)
    if owner in _ENCLOSING.get():
        yield
        return
    # Waiting for another asyncio task of this thread would stop that task too.
    if not lock.acquire(timeout=0 if owner and owner[0] == get_ident() else _PATIENCE):
        raise InputError(
            "A block of another thread or task is changing this model. Run such blocks one after "
            "another, or nest them in one thread."
        )
    _OWNERS[model] = owner = get_ident(), object()
    _ENCLOSING.set(_ENCLOSING.get() | {owner})
    try:
        yield
    finally:
        # A generator may leave its block in another thread.
        _ENCLOSING.set(_ENCLOSING.get() - {_OWNERS.pop(model)})
        lock.release()


def _counted(
    setting: Callable[[], AbstractContextManager[Any]],
) -> Callable[[], AbstractContextManager[None]]:
    """The first thread that needs the setting makes it, and the last one to leave undoes it."""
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


@_counted
def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code does not look for hooks that came after it."""
    return torch.compiler.set_stance("force_eager")


@_counted
def without_cudnn_attention() -> AbstractContextManager[Any]:
    """It plans anew for each shape, and each step of a reply has another."""
    undo, cuda = ExitStack(), torch.backends.cuda
    undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    cuda.enable_cudnn_sdp(enabled=False)
    return undo
