"""What a run records about its model."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from locos._model.attention.tap import input_device
from locos._model.loading import Source, library_versions, weights_hash

__all__ = ["describe", "library_versions"]

# Settings that change what a model computes without changing a weight.
_BEHAVIOUR = ("rope_parameters", "sliding_window", "layer_types", "hidden_act", "eos_token_id")


def describe(model: Any, source: Source) -> dict[str, Any]:
    config = model.config.get_text_config(decoder=True)
    settings = [getattr(config, name, None) for name in _BEHAVIOUR]
    settings.append(getattr(getattr(model, "generation_config", None), "eos_token_id", None))
    settings += [module.scaling for module in model.modules() if hasattr(module, "lora_alpha")]
    behaviour = json.dumps(settings, sort_keys=True)
    return {
        "revision": _commit(source),
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(input_device(model)),
        "weights_hash": weights_hash(model),
        "config_hash": hashlib.sha256(behaviour.encode()).hexdigest()[:16],
    }


def _commit(source: Source) -> str | None:
    """The Hub commit that was loaded: its files lie in a cache folder of that name."""
    if Path(source.name).is_dir():
        return None
    for name in ("adapter_config.json", "config.json"):
        try:
            file = cached_file(source.name, name, revision=source.revision, local_files_only=True)
        except OSError:
            continue
        if file:
            return Path(file).parent.name
    return source.revision
