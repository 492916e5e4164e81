"""A second model around the same weights, so that measuring never changes the user's own.

Hooks, the attention function and evaluation mode go on the replica. Other threads can therefore
use the model meanwhile, and nothing is left to undo.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from locos._model.structure.tracing import is_from

_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
# Their hooks prepare the module that is about to run.
_LIBRARIES = ("torch.", "transformers.", "compressed_tensors.")


@torch.inference_mode(False)
def replica(model: nn.Module) -> Any:
    """Its weights are frozen, so a backward pass saves nothing for their gradients."""
    modules = list(model.modules())
    copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        own = vars(copies[id(module)])
        for name, value in vars(module).copy().items():
            if name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = [pair for pair in value.copy().items() if not is_from(pair[1], "locos.")]
                own[name] = OrderedDict((key, _on(module, value, key, hook)) for key, hook in hooks)
            elif name in _TABLES and isinstance(value, dict):
                own[name] = type(value)((k, _copied(v, copies)) for k, v in value.copy().items())
            elif not (callable(value) and is_from(value, "locos.")):
                own[name] = _copied(value, copies)
        own["training"] = False
    return copies[id(model)]


def _on(module: nn.Module, hooks: dict[int, Any], key: int, hook: Any) -> Callable[..., Any]:
    """A user's hook is shown the module that it was put on, for as long as it is there."""
    if is_from(hook, _LIBRARIES):
        return hook
    return wraps(hook)(lambda _replica, *call: hook(module, *call) if key in hooks else None)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A forward that was set on a module is bound anew, or it would run the original."""
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = new = value
    again = partial(_copied, copies=copies)
    if type(value) is nn.Parameter:
        new = nn.Parameter(value.data, requires_grad=False)
        vars(new).update(vars(value))
    elif isinstance(value, PreTrainedConfig):
        new = copy.copy(value)
        vars(new).update({name: again(part) for name, part in vars(new).items()})
    elif isinstance(value, MethodType):
        new = MethodType(again(value.__func__), again(value.__self__))
    elif isinstance(value, partial):
        new = partial(again(value.func), *map(again, value.args), **value.keywords)
        vars(new).update(vars(value))
    elif isinstance(value, FunctionType):
        new = _rebound(value, again)
    copies[id(value)] = new
    return new


def _rebound(function: FunctionType, again: Callable[[Any], Any]) -> FunctionType:
    """A wrapper finds the forward that it wraps in its closure or, in a notebook, as a global."""
    code, names, closure = function.__code__, function.__globals__, function.__closure__ or ()
    wrapped = {n: again(names[n]) for n in code.co_names if isinstance(names.get(n), MethodType)}
    cells = tuple(
        CellType(again(cell.cell_contents))
        if cell != CellType() and callable(cell.cell_contents)
        else cell
        for cell in closure
    )
    defaults = tuple(map(again, function.__defaults__ or ()))
    new = FunctionType(code, names | wrapped if wrapped else names, None, defaults, cells)
    new.__kwdefaults__ = {name: again(x) for name, x in (function.__kwdefaults__ or {}).items()}
    return update_wrapper(new, function)  # type: ignore[return-value]
