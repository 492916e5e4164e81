"""Edits on the user's own model, for ``with locos.ablated(...)``, ``scaled`` and ``blinded``.

The user's code may call ``forward``, ``generate`` or ``backward``, from any thread. Where an edit
cannot be applied correctly, the call raises an error.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache

from locos._errors import InputError, UnsupportedModelError, warn
from locos._model.edits import CacheEdits, Replace, TokenSelection, replacing
from locos._model.modules import Layer, hooked, replaced, uncompiled
from locos._names import Scope

_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
# By model, the ``with`` block that holds it: its thread, and an object that stands for it.
_OWNERS: WeakKeyDictionary[nn.Module, tuple[int, object]] = WeakKeyDictionary()
# By model, what its open ``locos.compressed`` block does to attention.
COMPRESSED: WeakKeyDictionary[nn.Module, CacheEdits] = WeakKeyDictionary()
# The blocks around the running code.
_ENCLOSING = ContextVar[frozenset[object]]("enclosing", default=frozenset())
# Seconds to wait for a model. Its holder may be waiting for this thread, which would deadlock.
_PATIENCE = 300


@contextmanager
def holding(model: nn.Module) -> Iterator[None]:
    """Lock a model that a ``with`` block changes for all threads. Nested blocks share the lock."""
    lock, owner = _LOCKS.setdefault(model, threading.Lock()), _OWNERS.get(model)
    if owner in _ENCLOSING.get():
        yield
        return
    # Waiting for another asyncio task of this thread would stop that task too.
    if not lock.acquire(timeout=0 if owner and owner[0] == threading.get_ident() else _PATIENCE):
        raise InputError(
            "A block of another thread or task is changing this model. Run such blocks one after "
            "another, or nest them in one thread."
        )
    _OWNERS[model] = owner = threading.get_ident(), object()
    _ENCLOSING.set(_ENCLOSING.get() | {owner})
    try:
        yield
    finally:
        # A generator may leave its block in another thread.
        _ENCLOSING.set(_ENCLOSING.get() - {_OWNERS.pop(model)})
        lock.release()


def open_blocks(model: nn.Module) -> list["OpenBlock"]:
    """The model's open ``ablated``, ``scaled`` and ``blinded`` blocks, the outermost first."""
    hooks = (hook for part in model.modules() for hook in part._forward_pre_hooks.copy().values())
    return [hook for hook in hooks if isinstance(hook, OpenBlock)]


def open_edits(model: nn.Module, *, decodes: bool) -> list[Replace]:
    """The edits of the open blocks that hold for every token of any text."""
    blocks = open_blocks(model)
    if decodes and (refusal := next((each.refusal for each in blocks if each.refusal), None)):
        raise InputError(refusal)
    return [block.edit for block in blocks if not block.refusal]


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InputError(
        "The block changes no weight, so this would save the intact model. Save it outside the "
        "block, or write an ablated one with `locos export --format checkpoint`."
    )


class _Call(threading.local):
    """The forward call that this thread is in."""

    def __init__(self) -> None:
        # None between calls.
        self.tokens: TokenSelection | None = None
        # The layers whose edit has not run yet.
        self.pending: set[int] = set()
        self.undo = ExitStack()


class OpenBlock:
    """One ``with`` block. As the decoder's pre-hook, it picks the tokens that each call edits.

    ``layers`` are those that the edit changes, in the user's own model.
    """

    # Why locos cannot measure the model within the block, if it cannot.
    refusal = ""

    def __init__(
        self, model: Any, layers: Sequence[Layer], edit: Any, scope: Scope = "all"
    ) -> None:
        self._model, self._layers, self.edit, self._call = model, layers, edit, _Call()
        self._prompt_ends = _PromptEnds(model) if scope == "decode" else None
        if self._prompt_ends:
            self.refusal = str(_no_prompt_end("while locos measures the model"))

    @contextmanager
    def open(self, outer: nn.Module) -> Iterator[None]:
        """``outer`` is the model as the user gave it, perhaps in a wrapper."""
        if not self._layers:
            yield
            return
        model = self._model
        decoder = _parent(model, _parent(model, self._layers[0].block))
        with ExitStack() as undo:
            undo.enter_context(uncompiled())
            for owner in {outer, model}:
                undo.enter_context(replaced(owner, "save_pretrained", _refuse_saving))
            # Either may be called by itself, and a wrapper may call the model past its hooks.
            undo.enter_context(hooked({model, decoder}, self.expect_edits, before=True))
            undo.enter_context(hooked({model, decoder}, self.require_edits))
            undo.enter_context(hooked([decoder], self, before=True))
            undo.enter_context(decoder.register_forward_hook(self.finish, always_call=True))
            undo.callback(self.finish)
            for hook in self._hooks(decoder):
                undo.enter_context(hook)
            yield

    def _hooks(self, decoder: nn.Module) -> Iterator[AbstractContextManager[Any]]:
        for layer, hook_point in self.edit.hook_points(self._layers):
            yield hook_point.visiting(partial(self.apply, layer))
            # Deep-copying any module around the hook point now reaches ``__deepcopy__``.
            yield hooked([hook_point.module], self.forbid_copy, before=True)
        if self._prompt_ends is not None:
            yield self._prompt_ends.wrapping_generate()

    def __call__(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.finish()
        tokens: TokenSelection = slice(None)
        if self._prompt_ends is not None:
            tokens = self._prompt_ends.tokens_to_edit(named_arguments(decoder, args, kwargs))
        self._call.tokens = tokens
        for layer in (layer for layer in self._layers if layer.is_checkpointed):
            name, block = "_gradient_checkpointing_func", layer.block
            checkpoint = partial(self._checkpoint, getattr(block, name), layer, tokens)
            self._call.undo.enter_context(replaced(block, name, checkpoint))

    def __deepcopy__(self, _memo: Any) -> NoReturn:
        raise InputError(
            "A copy of the model would keep this block's changes for good. Copy it outside the "
            "block, or save an ablated model with `locos export --format checkpoint`."
        )

    def forbid_copy(self, *_: Any) -> None:
        """A hook that does nothing but refer to this block."""

    def finish(self, *_: Any) -> None:
        self._call.tokens = None
        self._call.undo.close()

    def expect_edits(self, *_: Any) -> None:
        self._call.pending = set(self.edit.by_layer)

    def require_edits(self, *_: Any) -> None:
        if missed := sorted(self._call.pending):
            raise UnsupportedModelError(
                f"The model ran without the change to its heads in layer {missed[0]}. A traced, "
                "fused or replaced forward passes by the modules that locos hooks."
            )

    def note_edit(self, layer: Layer) -> None:
        self._call.pending.discard(layer.index)

    def apply(self, layer: Layer, by_head: Tensor) -> None:
        self.note_edit(layer)
        if self._call.tokens is not None:
            self.edit.apply(layer.index, self._call.tokens, by_head)
        elif not layer.is_checkpointed:
            if self._prompt_ends is not None:
                raise InputError('A layer that is run by itself has no prompt: use scope="all".')
            self.edit.apply(layer.index, slice(None), by_head)

    def _checkpoint(
        self,
        checkpoint: Callable[..., Any],
        layer: Layer,
        tokens: TokenSelection,
        forward: Callable[..., Any],
        *args: Any,
        **options: Any,
    ) -> Any:
        """Gradient checkpointing reruns a layer, maybe after the block has ended. Edit that too."""

        def edited_forward(*args: Any, **kwargs: Any) -> Any:
            with self._rerunning(layer, tokens):
                return forward(*args, **kwargs)

        return checkpoint(edited_forward, *args, **options)

    def _rerunning(self, layer: Layer, tokens: TokenSelection) -> AbstractContextManager[None]:
        return replacing([layer] if self._call.tokens is None else [], [(self.edit, tokens)])


def named_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(module.forward).bind_partial(*args).arguments | kwargs


def _parent(model: nn.Module, part: nn.Module) -> nn.Module:
    return next(module for module in model.modules() if part in module.children())


class _PromptEnds(threading.local):
    """Where each prompt ends in a user's forward call, given its padding and its cache.

    Within ``generate``, the prompts are those that it was given. Any other call is a prompt.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        # Within generate, the column of each prompt's last token.
        self._ends: Tensor | None = None
        self._last_text: Tensor | None = None

    def wrapping_generate(self) -> AbstractContextManager[None]:
        generate = self._model.generate

        @wraps(generate)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            outer = self._ends  # The model may be its own assistant.
            self._ends = self._ends_of(*args[:2], **kwargs) if outer is None else outer
            try:
                return generate(*args, **kwargs)
            finally:
                self._ends = outer

        return replaced(self._model, "generate", wrapper)

    def tokens_to_edit(self, call: Mapping[str, Any]) -> TokenSelection:
        """In a decoder call with these arguments, each prompt's last token and all later ones."""
        text = first_given(call, "inputs_embeds", "input_ids")
        cache = next((value for value in call.values() if isinstance(value, Cache)), None)
        past = 0 if cache is None else int(cache.get_seq_length())
        batch, width = text.shape[:2]
        if self._ends is not None:
            if past >= self._ends.max():
                return slice(None)
            # generate() repeats each prompt for its beams and samples.
            ends = self._ends.repeat_interleave(batch // len(self._ends))
            return (torch.arange(past, past + width) >= ends[:, None]).to(text.device)
        self._warn_of_a_loop(None if past else text)
        if width == 1:
            return slice(None)
        real = _unpadded(call.get("attention_mask"), past, text)
        if (positions := call.get("position_ids")) is not None:
            jumps = positions.diff().to(real.device) != 1
            if (jumps & real[:, 1:] & real[:, :-1]).any():
                raise _no_prompt_end("where several texts are packed into one row")
        return torch.arange(width, device=real.device) == _last(real)[:, None]

    def _ends_of(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Tensor:
        options = options_in_force(self._model, generation_config, kwargs)
        if options.get("guidance_scale") not in (None, 1) or options.get("token_healing"):
            raise _no_prompt_end("with guidance_scale or token_healing, which run other prompts")
        given = kwargs | {"inputs": inputs, "bos": torch.ones(1, 1)}
        text = first_given(given, "inputs_embeds", "input_ids", "inputs", "bos")
        mask = kwargs.get("attention_mask")
        return _last(torch.ones(text.shape[:2]) if mask is None else mask).cpu()

    def _warn_of_a_loop(self, text: Tensor | None) -> None:
        """Detect a decoding loop without a cache: each text is the last one plus a token."""
        last, self._last_text = self._last_text, None if text is None else text.detach()
        if text is not None and last is not None and text[:, :-1].equal(last):
            warn(
                'scope="decode" takes this call for a new prompt, and changes only its last token. '
                "If it continues the call before, use a cache or generate()."
            )


def _unpadded(mask: Any, past: int, text: Tensor) -> Tensor:
    """[batch, tokens]: which of a call's tokens are not padding."""
    if isinstance(mask, Mapping):  # One for each kind of layer.
        mask = mask.get("full_attention", next(iter(mask.values())))
    batch, width = text.shape[:2]
    if mask is None:
        return text.new_ones(batch, width, dtype=torch.bool)
    if not isinstance(mask, Tensor):
        raise _no_prompt_end(f"in a {type(mask).__name__}")
    first = min(past, mask.shape[-1] - width)
    if mask.ndim == 2:
        return mask[:, first : first + width].bool()
    own = mask[:, 0].diagonal(first, -2, -1).expand(batch, -1)  # No token attends to padding.
    return own == 0 if own.is_floating_point() else own.bool()


def _last(real: Tensor) -> Tensor:
    """The index of each row's last true entry."""
    return real.long().cumsum(-1).argmax(-1)


def first_given(arguments: Mapping[str, Any], *names: str) -> Tensor:
    return next(arguments[name] for name in names if arguments.get(name) is not None)


def _no_prompt_end(where: str) -> InputError:
    return InputError(f'scope="decode" cannot tell where a prompt ends {where}. Use scope="all".')


def options_in_force(model: Any, generation_config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The options of a ``generate`` call: its keywords override its config, then the model's."""
    own = getattr(generation_config, "__dict__", {})
    chosen = {name: value for name, value in own.items() if value is not None}
    return vars(model.generation_config) | chosen | given
