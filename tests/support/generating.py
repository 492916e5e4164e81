"""transformers' ``generate`` on lists of tokens, and the cache that it returns."""

import torch
from transformers import DynamicCache

from support.tiny import PAD_ID


def generate(model, prompts, tokens=5, mask=None, **options):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD_ID] * (width - len(prompt)) + prompt for prompt in prompts])
    return model.generate(
        ids,
        attention_mask=ids != PAD_ID if mask is None else mask,
        max_new_tokens=tokens,
        eos_token_id=None,
        suppress_tokens=[PAD_ID],
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, DynamicCache))


def cache_argument(result):
    return {name: value for name, value in result.items() if isinstance(value, DynamicCache)}


def storage_bytes(cache):
    """All that the attention layers keep alive, but for the columns, which they share."""
    layers = [layer for layer in cache.layers if hasattr(layer, "keys")]
    held = [x for layer in layers for x in vars(layer).values() if isinstance(x, torch.Tensor)]
    return sum(x.untyped_storage().nbytes() for x in held if x.dtype != torch.long)
