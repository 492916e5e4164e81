"""Where each prompt ends in a user's forward call, which padding and caches make no one column."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from locos._errors import InputError, warn
from locos._model.ablation import Chosen
from locos._model.generate_options import options_in_force
from locos._model.structure.tracing import replaced


class PromptEnds(threading.local):
    """Within ``generate``, the prompts are those that it was given. Any other call is a prompt."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # Within generate, the column of each prompt's last token.
        self._ends: Tensor | None = None
        self._last_text: Tensor | None = None

    def watching_generate(self) -> AbstractContextManager[None]:
        generate = self._model.generate

        @wraps(generate)
        def watched(*args: Any, **kwargs: Any) -> Any:
            outer = self._ends  # The model may be its own assistant.
            self._ends = self._ends_of(*args[:2], **kwargs) if outer is None else outer
            try:
                return generate(*args, **kwargs)
            finally:
                self._ends = outer

        return replaced(self._model, "generate", watched)

    def tokens_from_there(self, call: Mapping[str, Any]) -> Chosen:
        """Of a call of the decoder with these arguments, the tokens from each prompt's last on."""
        text = _first_given(call, "inputs_embeds", "input_ids")
        cache = next((value for value in call.values() if isinstance(value, Cache)), None)
        past = 0 if cache is None else int(cache.get_seq_length())
        batch, width = text.shape[:2]
        if self._ends is not None:
            if past >= self._ends.max():
                return slice(None)
            # Beams and further samples stand beside their prompt.
            ends = self._ends.repeat_interleave(batch // len(self._ends))
            return (torch.arange(past, past + width) >= ends[:, None]).to(text.device)
        self._warn_of_a_loop(None if past else text)
        if width == 1:
            return slice(None)
        real = _unpadded(call.get("attention_mask"), past, text)
        if (positions := call.get("position_ids")) is not None:
            jumps = positions.diff().to(real.device) != 1
            if (jumps & real[:, 1:] & real[:, :-1]).any():
                raise no_prompt_end("where several texts are packed into one row")
        return torch.arange(width, device=real.device) == _last(real)[:, None]

    def _ends_of(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Tensor:
        options = options_in_force(self._model, generation_config, kwargs)
        if options.get("guidance_scale") not in (None, 1) or options.get("token_healing"):
            raise no_prompt_end("with guidance_scale or token_healing, which run other prompts")
        given = kwargs | {"inputs": inputs, "bos": torch.ones(1, 1)}
        text = _first_given(given, "inputs_embeds", "input_ids", "inputs", "bos")
        mask = kwargs.get("attention_mask")
        return _last(torch.ones(text.shape[:2]) if mask is None else mask).cpu()

    def _warn_of_a_loop(self, text: Tensor | None) -> None:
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
        raise no_prompt_end(f"in a {type(mask).__name__}")
    first = min(past, mask.shape[-1] - width)
    if mask.ndim == 2:
        return mask[:, first : first + width].bool()
    own = mask[:, 0].diagonal(first, -2, -1).expand(batch, -1)  # No token attends to padding.
    return own == 0 if own.is_floating_point() else own.bool()


def _last(real: Tensor) -> Tensor:
    return real.long().cumsum(-1).argmax(-1)


def _first_given(arguments: Mapping[str, Any], *names: str) -> Tensor:
    return next(arguments[name] for name in names if arguments.get(name) is not None)


def no_prompt_end(where: str) -> InputError:
    return InputError(f'scope="decode" cannot tell where a prompt ends {where}. Use scope="all".')
