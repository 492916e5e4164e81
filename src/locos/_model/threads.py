"""What threads share: a model that a block changes, and torch's settings for the process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Lock, RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from locos._errors import InputError

_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
# In seconds. The thread that holds a model may itself be waiting for this one.
_PATIENCE = 300


@contextmanager
def holding(model: nn.Module) -> Iterator[None]:
    """A block changes the model for all threads, so the blocks of two threads take turns."""
    lock = _LOCKS.setdefault(model, RLock())
    if not lock.acquire(timeout=_PATIENCE):
        raise InputError(
            f"Another thread's block has changed this model for {_PATIENCE} s. To nest blocks, "
            "enter them in one thread."
        )
    try:
        yield
    finally:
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
