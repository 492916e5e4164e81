"""Rotary positions: how far they reach, and where they depend on the length of the text."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from locos._model.structure.tracing import hooked


def context_limit(config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "dynamic", "linear") and rope.get("factor"):
        unscaled = rope.get("original_max_position_embeddings") or limit
        limit = max(limit, int(rope["factor"] * unscaled))
    return limit if limit > 0 else None


def switching_length(config: Any) -> int | None:
    """The length past which the frequencies change: once (LongRoPE), or with every token."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if long := _of_type(config, "longrope"):
        return long.get("original_max_position_embeddings", limit)
    return limit if is_dynamic(config) else None


def is_dynamic(config: Any) -> bool:
    return _of_type(config, "dynamic") is not None


def follows_length(module: nn.Module) -> bool:
    kinds = str(vars(module).get("rope_type"))
    return "dynamic" in kinds or "longrope" in kinds


def forgetting_lengths(model: nn.Module) -> AbstractContextManager[None]:
    """Dynamic RoPE keeps the frequencies of the longest text so far. Give each text its own."""

    def forget(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def first_only(value: Any) -> Any:
            is_positions = torch.is_tensor(value) and not value.is_floating_point()
            return torch.zeros_like(value[..., :1]) if is_positions else value

        # A short text is what resets it.
        module.forward(*map(first_only, args), **{k: first_only(v) for k, v in kwargs.items()})

    dynamic = [m for m in model.modules() if "dynamic" in str(vars(m).get("rope_type"))]
    return hooked(dynamic, forget, before=True)


def _of_type(config: Any, kind: str) -> dict[str, Any] | None:
    given = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    # There may be a set of parameters for each kind of layer.
    sets = (each for each in (given, *given.values()) if isinstance(each, dict))
    return next((rope for rope in sets if rope.get("rope_type") == kind), None)
