"""Edits that stand while a user's own code runs the model, in whatever way: right, or refused."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from locos._ablation import Scope
from locos._errors import InputError, UnsupportedModelError
from locos._model.ablation import Chosen, Edit, editing
from locos._model.prompt_ends import PromptEnds, no_prompt_end
from locos._model.structure.anatomy import unwrap
from locos._model.structure.tracing import hooked, replaced
from locos._model.threads import uncompiled


@contextmanager
def intervening(outer: nn.Module, edits: Sequence[Edit], scope: Scope) -> Iterator[None]:
    if not edits:
        yield
        return
    model = unwrap(outer)
    decoder = _owner(model, _owner(model, edits[0].layer.block))
    standing = _Standing(edits, PromptEnds(model) if scope == "decode" else None)
    with ExitStack() as undo:
        undo.enter_context(uncompiled())
        for owner in {outer, model}:
            undo.enter_context(replaced(owner, "save_pretrained", _refuse_saving))
        # Either may be called by itself, and a wrapper may call the model past its hooks.
        undo.enter_context(hooked({model, decoder}, standing.expect_edits, before=True))
        undo.enter_context(hooked({model, decoder}, standing.require_edits))
        undo.enter_context(hooked([decoder], standing, before=True))
        undo.enter_context(decoder.register_forward_hook(standing.finish, always_call=True))
        undo.callback(standing.finish)
        for edit in edits:
            undo.enter_context(edit.site.visiting(partial(standing.apply, edit)))
            # A copy of any part that holds the site meets this hook's owner, which refuses.
            undo.enter_context(hooked([edit.site.module], standing.stand_by, before=True))
        if standing.prompt_ends is not None:
            undo.enter_context(standing.prompt_ends.watching_generate())
        yield


def standing_edits(model: nn.Module, *, decodes: bool) -> list[Edit]:
    """Those of the open blocks that apply to every token, the outermost first."""
    hooks = (hook for part in model.modules() for hook in part._forward_pre_hooks.copy().values())
    blocks = [hook for hook in hooks if isinstance(hook, _Standing)]
    if decodes and any(block.prompt_ends for block in blocks):
        raise no_prompt_end("while locos measures the model")
    return [edit for block in blocks if not block.prompt_ends for edit in block.edits]


def _refuse_saving(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InputError(
        "The block changes no weight, so this would save the intact model. Save it outside the "
        "block, or write an ablated one with `locos export --format checkpoint`."
    )


class _Call(threading.local):
    """The forward call that this thread is in."""

    def __init__(self) -> None:
        # None between calls.
        self.tokens: Chosen | None = None
        self.pending: set[Edit] = set()
        self.undo = ExitStack()


class _Standing:
    def __init__(self, edits: Sequence[Edit], prompt_ends: PromptEnds | None) -> None:
        self.edits, self.prompt_ends, self._call = edits, prompt_ends, _Call()

    def __call__(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.finish()
        tokens: Chosen = slice(None)
        if self.prompt_ends is not None:
            named = inspect.signature(decoder.forward).bind_partial(*args).arguments
            tokens = self.prompt_ends.tokens_from_there(named | kwargs)
        self._call.tokens = tokens
        for edit in filter(_is_checkpointed, self.edits):
            name, block = "_gradient_checkpointing_func", edit.layer.block
            checkpoint = partial(self._checkpoint, getattr(block, name), edit, tokens)
            self._call.undo.enter_context(replaced(block, name, checkpoint))

    def __deepcopy__(self, _memo: Any) -> NoReturn:
        raise InputError(
            "A copy of the model would keep this block's changes for good. Copy it outside the "
            "block, or save an ablated model with `locos export --format checkpoint`."
        )

    def stand_by(self, *_: Any) -> None:
        pass

    def finish(self, *_: Any) -> None:
        self._call.tokens = None
        self._call.undo.close()

    def expect_edits(self, *_: Any) -> None:
        self._call.pending = set(self.edits)

    def require_edits(self, *_: Any) -> None:
        if missed := sorted(edit.layer.index for edit in self._call.pending):
            raise UnsupportedModelError(
                f"The model ran without the change to its heads in layer {missed[0]}. A traced, "
                "fused or replaced forward passes by the modules that locos hooks."
            )

    def apply(self, edit: Edit, by_head: Tensor) -> None:
        self._call.pending.discard(edit)
        if self._call.tokens is not None:
            edit.apply(self._call.tokens, by_head)
        elif not _is_checkpointed(edit):
            if self.prompt_ends is not None:
                raise InputError('A layer that is run by itself has no prompt: use scope="all".')
            edit.apply(slice(None), by_head)

    def _checkpoint(
        self,
        checkpoint: Callable[..., Any],
        edit: Edit,
        tokens: Chosen,
        forward: Callable[..., Any],
        *args: Any,
        **options: Any,
    ) -> Any:
        """backward() runs a layer again, maybe after the block: with the edit that it first had."""

        def as_at_first(*args: Any, **kwargs: Any) -> Any:
            with editing([edit] if self._call.tokens is None else [], tokens):
                return forward(*args, **kwargs)

        return checkpoint(as_at_first, *args, **options)


def _is_checkpointed(edit: Edit) -> bool:
    block = edit.layer.block
    return block.training and getattr(block, "gradient_checkpointing", False)


def _owner(model: nn.Module, part: nn.Module) -> nn.Module:
    return next(module for module in model.modules() if part in module.children())
