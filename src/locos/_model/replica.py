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
from locos._model.intervening import COMPRESSED, open_blocks
from locos._model.modules import HookPoint, Layer, ModuleCall, is_from
from locos._model.structure import Ending, Structure

T = TypeVar("T")

# How many model states, and results for each, are kept: enough for a few adapters and calibrations.
_STATES, _RESULTS = 4, 16
# Checksums per tensor. A prime, so that swapping blocks of weights, such as heads, changes them.
_CHECKSUMS = 1021
# Attributes that the fingerprint skips: torch's own, and those that compile, generate and we add.
_IGNORED = {*vars(nn.Module()), "_cache", "_compiled_call", "_compiled_call_impl"}
_IGNORED |= {"generate", "save_pretrained"}

# By model and fingerprint, a memo table. A value that held the model would keep it alive.
_MEMOS: WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = WeakKeyDictionary()

# A module's dicts of parameters, buffers, children and hooks.
_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
# Hooks of these libraries prepare the module that is about to run, so they must get the replica's.
_LIBRARIES = ("torch.", "transformers.", "compressed_tensors.")


def memos_of(model: nn.Module) -> dict[Hashable, Any]:
    """The memo table for the model in its present state."""
    return memo(_MEMOS.setdefault(model, {}), _fingerprint(model), dict, _STATES)


def memo(
    table: dict[Hashable, Any], key: Hashable, compute: Callable[[], T], most: int = _RESULTS
) -> T:
    """The result stored under ``key``, computed if missing. The ``most`` recently used are kept."""
    # Each dict operation is atomic, since threads share the table.
    found = table.pop(key, None)
    table[key] = found = compute() if found is None else found
    for oldest in list(table)[:-most]:
        table.pop(oldest, None)
    return found


def memoised_means(engine: Engine, key: Hashable, compute: Callable[[], T]) -> T:
    """``key`` names all that the means depend on besides the model, such as the texts."""
    model, effect = engine.hook.model, None
    if _user_hook_ids(model) or any(_is_patched(module) for module in model.modules()):
        # The fingerprint cannot see into a user's hooks, so add their present effect to the key.
        effect = _digest([engine.hook.sample_logits(8)])
    return memo(engine.memos, ("means", key, effect), compute)


def tokenizer_key(tokenizer: Any, texts: Sequence[str] | None = None) -> str:
    """Tells tokenizers apart: by what they make of ``texts``, or else by all of their rules."""
    # A call also resets the padding and truncation that the last one left among the rules.
    found = [tokenizer(list(texts or ["."])).input_ids, tokenizer.special_tokens_map]
    if texts is None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        found += [tokenizer.chat_template, backend.to_str() if backend else tokenizer.get_vocab()]
    return hashlib.sha256(repr(found).encode()).hexdigest()


def map_modules(part: Any, swap: Callable[[Any], Any]) -> Any:
    """A copy of a ``Structure``, or of a part of one, with ``swap`` applied to every module."""
    if isinstance(part, nn.Module | ModuleName):
        return swap(part)
    if isinstance(part, ModuleCall):
        return replace(part, module=swap(part.module))
    if isinstance(part, Structure | Layer | HookPoint | Ending):
        fields = part.__dataclass_fields__
        return replace(part, **{name: map_modules(getattr(part, name), swap) for name in fields})
    if isinstance(part, dict):
        return {swap(module): map_modules(call, swap) for module, call in part.items()}
    return [map_modules(item, swap) for item in part] if isinstance(part, list) else part


def moved(part: Any, source: nn.Module, target: nn.Module) -> Any:
    """Carry a ``Structure``, or a part of one, from a model to its replica or back."""
    return map_modules(part, dict(zip(source.modules(), target.modules(), strict=True)).__getitem__)


class ModuleName(str):
    """Stands for a module in a memoised ``Structure``, which must not keep a replica alive."""


def _fingerprint(model: nn.Module) -> str:
    """A hash of weights, settings and hooks. Only the values reveal a change through ``.data``."""
    configs: dict[int, Any] = {}
    found: list[Any] = list(_user_hook_ids(model))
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
            if _follows_length(module):  # Its buffers change with each text's length.
                continue
            settings = {k: v for k, v in vars(module).copy().items() if k not in _IGNORED}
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
        whole = len(raw) - len(raw) % (8 * _CHECKSUMS)
        # Sums of integers are exact, so a change in one bit of one weight shows.
        by_column = raw[:whole].view(torch.int64).view(-1, _CHECKSUMS).sum(0)
        sums[raw.device] += [by_column.view(torch.uint8), raw[whole:].clone()]
    digest = hashlib.sha256()
    for parts in sums.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.hexdigest()


def unhashed_change(model: nn.Module) -> str | None:
    """What, if anything, may change the model's results without a trace in a run's hashes."""
    parts = list(model.modules())
    # accelerate and compressed-tensors replace a forward whenever such a model is loaded.
    marks = {"_hf_hook", "quantization_scheme", "_original_forward_func"}
    own = (part for part in parts if marks.isdisjoint(vars(part)))
    adapted = (part for part in parts if hasattr(part, "adapter_layer_names"))
    found = {
        "within ablated, scaled, blinded or compressed": open_blocks(model) or model in COMPRESSED,
        "on a model with hooks of yours": _user_hook_ids(model, _LIBRARIES),
        "on a model with a replaced forward": any(map(_is_patched, own)),
        "under autocast": any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))),
        "while an adapter is switched off": any(map(_has_idle_adapter, adapted)),
    }
    return next((change for change, applies in found.items() if applies), None)


def _has_idle_adapter(layer: Any) -> bool:
    loaded = {name for table in layer.adapter_layer_names for name in getattr(layer, table)}
    return layer.disable_adapters or not loaded <= {*layer.active_adapters}


def _user_hook_ids(model: nn.Module, libraries: tuple[str, ...] = ("transformers.",)) -> list[int]:
    """The ids of users' hooks; torch never reuses one. transformers' hooks only collect outputs."""
    tables = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    for module in model.modules():
        tables += [module._forward_pre_hooks, module._forward_hooks]
    hooks = (pair for table in tables for pair in table.copy().items())
    return [number for number, hook in hooks if not is_from(hook, ("locos.", *libraries))]


def _is_patched(module: nn.Module) -> bool:
    is_own = getattr(module.forward, "__func__", None) is type(module).forward
    is_own = is_own or "forward" not in vars(module)
    return not (is_own or is_from(module.forward, ("locos.", "torch.")))


@torch.inference_mode(False)
def replica(model: nn.Module) -> Any:
    """A copy of the module tree in evaluation mode, with shared weights and no locos hooks.

    Its parameters are frozen, so a backward pass saves nothing for their gradients.
    """
    modules = list(model.modules())
    copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        own = vars(copies[id(module)])
        for name, value in vars(module).copy().items():
            if name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = [pair for pair in value.copy().items() if not is_from(pair[1], "locos.")]
                own[name] = OrderedDict(
                    (key, _replica_hook(module, value, key, hook)) for key, hook in hooks
                )
            elif name in _TABLES and isinstance(value, dict):
                own[name] = type(value)((k, _copied(v, copies)) for k, v in value.copy().items())
            elif not (callable(value) and is_from(value, "locos.")):
                own[name] = _copied(value, copies)
        own["training"] = False
    return copies[id(model)]


def _replica_hook(
    module: nn.Module, hooks: dict[int, Any], key: int, hook: Any
) -> Callable[..., Any]:
    """For the replica: a user's hook gets the original module, and stops once it is removed."""
    if is_from(hook, _LIBRARIES):
        return hook
    return wraps(hook)(lambda _replica, *call: hook(module, *call) if key in hooks else None)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """An attribute's value for the replica. Callables are rebound to the replica's modules."""
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = new = value
    copied = partial(_copied, copies=copies)
    if type(value) is nn.Parameter:
        new = nn.Parameter(value.data, requires_grad=False)
        vars(new).update(vars(value))
    elif isinstance(value, PreTrainedConfig):
        new = copy.copy(value)
        vars(new).update({name: copied(part) for name, part in vars(new).items()})
    elif isinstance(value, MethodType):
        new = MethodType(copied(value.__func__), copied(value.__self__))
    elif isinstance(value, partial):
        new = partial(copied(value.func), *map(copied, value.args), **value.keywords)
        vars(new).update(vars(value))
    elif isinstance(value, FunctionType):
        new = _rebound_function(value, copied)
    copies[id(value)] = new
    return new


def _rebound_function(function: FunctionType, copied: Callable[[Any], Any]) -> FunctionType:
    """Rebind the forward that a wrapper calls: in its closure, its defaults or its globals."""
    code, names, closure = function.__code__, function.__globals__, function.__closure__ or ()
    wrapped = {n: copied(names[n]) for n in code.co_names if isinstance(names.get(n), MethodType)}
    cells = tuple(
        CellType(copied(cell.cell_contents))
        if cell != CellType() and callable(cell.cell_contents)
        else cell
        for cell in closure
    )
    defaults = tuple(map(copied, function.__defaults__ or ()))
    new = FunctionType(code, names | wrapped if wrapped else names, None, defaults, cells)
    new.__kwdefaults__ = {name: copied(x) for name, x in (function.__kwdefaults__ or {}).items()}
    return update_wrapper(new, function)  # type: ignore[return-value]


def _follows_length(module: nn.Module) -> bool:
    """Whether it is a RoPE module whose frequencies depend on the text's length."""
    kinds = str(vars(module).get("rope_type"))
    return "dynamic" in kinds or "longrope" in kinds
