"""A replica of the user's model to measure on, and a memo of what is known about the model.

Hooks, the attention function and evaluation mode go on the replica, which shares the weights. Other
threads can use the model meanwhile, and nothing is left to undo. The memo is keyed by a fingerprint
of the weights, settings and hooks, and is not stored on the model.
"""

import copy
import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial, update_wrapper, wraps
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedConfig

from locos._model.engine import Engine
from locos._model.modules import HookPoint, Layer, ModuleCall, is_from, sample_tokens
from locos._model.structure import Ending, Structure

T = TypeVar("T")

# Enough to switch between a few adapters, and to calibrate each in several ways.
_STATES, _RESULTS = 4, 16
# A prime, so that weights which trade places, as two heads' would, land in other sums.
_SUMS = 1021
# torch's bookkeeping, and what compiling, generating and our own blocks leave on a module.
_NO_SETTINGS = {*vars(nn.Module()), "_cache", "_compiled_call", "_compiled_call_impl"}
_NO_SETTINGS |= {"generate", "save_pretrained"}

# No value refers to a module, or it would keep its key alive.
_MEMORIES: WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = WeakKeyDictionary()

_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
# Their hooks prepare the module that is about to run.
_LIBRARIES = ("torch.", "transformers.", "compressed_tensors.")


def memory_of(model: nn.Module) -> dict[Hashable, Any]:
    """Where results are kept for the model as it is now."""
    return _recall(_MEMORIES.setdefault(model, {}), _fingerprint(model), dict, _STATES)


def memo(memory: dict[Hashable, Any], key: Hashable, compute: Callable[[], T]) -> T:
    return _recall(memory, key, compute, _RESULTS)


def memoised_means(engine: Engine, key: Hashable, compute: Callable[[], T]) -> T:
    """``key`` names all that the means depend on beside the model: site, tokenizer and texts."""
    model, effect = engine.hook.model, None
    if _hooks(model) or any(_is_patched(module) for module in model.modules()):
        # What others' code does depends on more than we can read, so see what it does now.
        tokens = torch.tensor([sample_tokens(model, 8)], device=engine.hook.device)
        logits = model(input_ids=tokens, use_cache=False, return_dict=True).logits
        effect = _digest([logits])
    return memo(engine.memory, ("means", key, effect), compute)


def tokenizer_key(tokenizer: Any, texts: Sequence[str] | None = None) -> str:
    """Tells tokenizers apart: by what they make of ``texts``, or else by all of their rules."""
    # A call also resets the padding and truncation that the last one left among the rules.
    found = [tokenizer(list(texts or ["."])).input_ids, tokenizer.special_tokens_map]
    if texts is None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        found += [tokenizer.chat_template, backend.to_str() if backend else tokenizer.get_vocab()]
    return hashlib.sha256(repr(found).encode()).hexdigest()


def rebound(part: Any, swap: Callable[[Any], Any]) -> Any:
    """An anatomy or its layers with each module swapped: for its name, or for that of a replica."""
    if isinstance(part, nn.Module | Place):
        return swap(part)
    if isinstance(part, ModuleCall):
        return replace(part, module=swap(part.module))
    if isinstance(part, Structure | Layer | HookPoint | Ending):
        fields = part.__dataclass_fields__
        return replace(part, **{name: rebound(getattr(part, name), swap) for name in fields})
    if isinstance(part, dict):
        return {swap(module): rebound(step, swap) for module, step in part.items()}
    return [rebound(item, swap) for item in part] if isinstance(part, list) else part


def moved(part: Any, source: nn.Module, target: nn.Module) -> Any:
    """The same anatomy or layers in a replica of the model, or back."""
    return rebound(part, dict(zip(source.modules(), target.modules(), strict=True)).__getitem__)


class Place(str):
    """A module's name within its model."""


def _recall(kept: dict[Hashable, Any], key: Hashable, compute: Callable[[], T], most: int) -> T:
    # Each step is atomic, since threads share the table.
    found = kept.pop(key, None)
    kept[key] = found = compute() if found is None else found
    for oldest in list(kept)[:-most]:
        kept.pop(oldest, None)
    return found


def _fingerprint(model: nn.Module) -> str:
    """It reads every weight, since a change through ``.data`` shows nowhere else."""
    configs: dict[int, Any] = {}
    found: list[Any] = list(_hooks(model))
    for kind in ("cpu", "cuda", "mps"):
        found.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))

    def plain(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            if id(value) not in configs:
                configs[id(value)] = plain(vars(value).copy())
            return list(configs).index(id(value))
        if isinstance(value, dict):
            return [(key, plain(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, Tensor):
            return value.dtype, value.shape, _digest([value])
        return value if isinstance(value, str | int | float | None) else id(value)

    def weights() -> Iterator[Tensor]:
        seen = set()
        for name, module in model.named_modules():
            found.append((name, id(type(module)), id(type(module).forward)))
            if follows_length(module):  # It holds only what follows from the config and a text.
                continue
            settings = {k: v for k, v in vars(module).copy().items() if k not in _NO_SETTINGS}
            found.append(repr(plain(settings)))
            if not _tensors(module):
                continue
            with align_module_device(module):
                for tensor in _tensors(module):
                    found.append(f"{tensor.dtype} {tensor.shape} {tensor.device}")
                    if tensor not in seen:
                        yield tensor
            seen.update(_tensors(module))

    digest = _digest(weights())
    return hashlib.sha256(repr((digest, found, [*configs.values()])).encode()).hexdigest()


def _tensors(module: nn.Module) -> list[Tensor]:
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def _digest(tensors: Iterator[Tensor] | list[Tensor]) -> str:
    """One pass over the tensors where they lie, and one transfer from each device."""
    sums: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.is_meta:
            continue
        data = tensor.data if type(tensor.data) is Tensor else tensor.dequantize()
        raw = data.contiguous().view(-1).view(torch.uint8)
        raw = raw.clone() if raw.storage_offset() % 8 else raw
        whole = len(raw) - len(raw) % (8 * _SUMS)
        # Sums of integers are exact, so a change in one bit of one weight shows.
        by_column = raw[:whole].view(torch.int64).view(-1, _SUMS).sum(0)
        sums[raw.device] += [by_column.view(torch.uint8), raw[whole:].clone()]
    digest = hashlib.sha256()
    for parts in sums.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.hexdigest()


def _hooks(model: nn.Module) -> list[int]:
    """The numbers of others' hooks, which are never reused. transformers' only collect outputs."""
    tables = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    for module in model.modules():
        tables += [module._forward_pre_hooks, module._forward_hooks]
    hooks = (pair for table in tables for pair in table.copy().items())
    return [number for number, hook in hooks if not is_from(hook, ("locos.", "transformers."))]


def _is_patched(module: nn.Module) -> bool:
    return "forward" in vars(module) and not is_from(module.forward, ("locos.", "torch."))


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


def follows_length(module: nn.Module) -> bool:
    kinds = str(vars(module).get("rope_type"))
    return "dynamic" in kinds or "longrope" in kinds
