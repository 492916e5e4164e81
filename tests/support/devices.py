"""Two pretended GPUs. The numbers are the CPU's; each tensor only carries a label that says where
it would be, and torch's calls are held to CUDA's rules for mixing them.

One fault of a CUDA kernel is imitated. Beyond that it says nothing about kernels or speed, and a
backward pass is not held to the rules.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

HOST, FIRST, SECOND = torch.device("cpu"), torch.device("cuda:0"), torch.device("cuda:1")
FREE_BYTES = 1 << 30

_WAITS = {"item", "tolist", "equal", "allclose", "nonzero", "unique", "masked_select"}
_WAITS |= {"__bool__", "__int__", "__float__", "__index__", "__format__"}
# These take from their other arguments no more than a shape or a dtype.
_LIKE = {"view_as", "reshape_as", "expand_as"}


def place(tensor):
    return tensor.__dict__.get("pretended", HOST)


class Devices(TorchFunctionMode):
    """Counts what makes the host wait: results that it fetches, and tensors that it sends.

    It also counts the calls of fused attention.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        given = [x for x in _leaves([args, kwargs]) if isinstance(x, Tensor)]
        given = [x for x in given if not isinstance(x, CausalBias)]  # It only names a pattern.
        if name == "__get__" and (own := place(args[0])) != HOST:
            answers = {"device": own, "is_cpu": False, "is_cuda": True}
            if func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        if name in ("to", "cpu", "type_as"):
            return self._move(name, args, kwargs)
        if name == "__deepcopy__":
            return func(*args, **kwargs)
        if name == "grad":
            slopes = func(*args, **kwargs)
            return tuple(_label(x, place(y)) for x, y in zip(slopes, args[1], strict=True))
        target = self._meet(name, args, given)
        if name == "scaled_dot_product_attention" and target != HOST and len(args) > 3:
            args = *args[:3], _mask_as_read(*args[:4]), *args[4:]
            self.counts["attended"] += 1
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            target, kwargs["device"] = _numbered(kwargs["device"]), HOST
            has_data = name in ("tensor", "as_tensor") and not (
                isinstance(args[0], list) and not args[0]
            )
            self.counts["sent"] += has_data and target != HOST
        elif target != HOST and name in ("numpy", "__array__"):
            raise TypeError(f"A tensor on {target} is no array.")
        self.counts["fetched"] += target != HOST and name in _WAITS
        return _label(func(*args, **kwargs), target)

    def _meet(self, name, args, given):
        """Where the result lies."""
        places = {place(x) for x in given if x.ndim or place(x) != HOST}
        if name in ("__getitem__", "__setitem__"):
            own, index = place(args[0]), args[1] if isinstance(args[1], tuple) else args[1:2]
            for part in index if own != HOST else ():
                is_tensor = isinstance(part, Tensor)
                self.counts["sent"] += place(part) == HOST if is_tensor else isinstance(part, list)
                self.counts["fetched"] += is_tensor and part.dtype == torch.bool
            picking = [part for part in index if isinstance(part, Tensor)]
            places = {own, *({*map(place, picking)} - {HOST})}
            if name == "__setitem__" and isinstance(args[2], Tensor) and args[2].ndim:
                # Only an assignment to a plain slice may copy from elsewhere.
                is_slice = not picking and not any(isinstance(part, list) for part in index)
                places.add(own if is_slice else place(args[2]))
                self._count(place(args[2]), own)
        elif name == "copy_":
            self._count(place(args[1]), place(args[0]))
        if name == "copy_" or name in _LIKE:
            return place(args[0])
        if len(places) > 1:
            raise RuntimeError(f"{name} was given tensors on {places}.")
        return next(iter(places), HOST)

    def _move(self, name, args, kwargs):
        tensor = args[0]
        target, dtype = HOST if name == "cpu" else place(tensor), tensor.dtype
        for wish in (*args[1:], kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(wish, Tensor):
                target, dtype = place(wish), wish.dtype
            elif isinstance(wish, torch.dtype):
                dtype = wish
            elif isinstance(wish, str | torch.device):
                target = _numbered(wish)
        self._count(place(tensor), target)
        is_copied = target != place(tensor) or kwargs.get("copy", False)
        return _label(tensor.to(dtype, copy=is_copied), target)

    def _count(self, source, target):
        self.counts["sent"] += source == HOST != target
        self.counts["fetched"] += target == HOST != source


@contextmanager
def pretending():
    memory = {"memory_reserved": lambda _: 0, "memory_allocated": lambda _: 0}
    with (
        mock.patch.multiple(torch.cuda, mem_get_info=lambda _: (FREE_BYTES,) * 2, **memory),
        Devices() as devices,
    ):
        yield devices.counts


def spread(model):
    """As a device map would: the embedding and first block on one GPU, the rest on another."""
    decoder = model.get_decoder()
    parts = dict.fromkeys([*decoder.layers, decoder.norm, decoder.rotary_emb], SECOND)
    parts |= {decoder.layers[0]: FIRST, decoder.embed_tokens: FIRST}
    parts[model.lm_head] = FIRST if model.config.tie_word_embeddings else SECOND
    for part, device in parts.items():
        _label([*part.parameters(), *part.buffers()], device)
    for part, device in {model: FIRST, **parts}.items():
        skipped = model._skip_keys_device_placement
        hook = AlignDevicesHook(device, io_same_device=part is model, skip_keys=skipped)
        hook.init_hook = lambda module: module  # The weights are already there.
        add_hook_to_module(part, hook)
    return model


def _mask_as_read(query, key, value, mask):
    """As in ``advance_to_block`` of torch's memory-efficient kernel, in kernel_forward.h.

    If a block has one row and the heads share their keys, the mask's head stride replaces its row
    stride. For a mask that the heads share too, that is 0, so the row reads the first row's mask.
    """
    block = 32 if value.shape[-1] > 64 else 64
    is_alone = query.shape[2] % block == 1 and key.stride(1) == value.stride(1) == 0
    needs_gradient = any(x.requires_grad for x in (query, key, value))
    if mask is None or isinstance(mask, CausalBias) or needs_gradient or not is_alone:
        return mask
    return torch.cat([mask[..., :-1, :], mask[..., :1, :]], dim=-2)


def _numbered(device):
    device = torch.device(device)
    return FIRST if device == torch.device("cuda") else device


def _leaves(value):
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    return [value]


def _label(result, device):
    for leaf in _leaves(result) if device != HOST else ():
        if isinstance(leaf, Tensor):
            leaf.pretended = device
    return result
