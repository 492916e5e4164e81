"""What a run records about its model."""

import hashlib
import inspect
import json
import linecache
import re
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from transformers import masking_utils
from transformers.utils import cached_file

from locos._model.attention.tap import input_device
from locos._model.loading import Source, library_versions, weights_hash

__all__ = ["describe", "library_versions"]

# What config_hash covers. Stored runs hold it, so this must not change.
_BEHAVIOUR = ("rope_parameters", "sliding_window", "layer_types", "hidden_act", "eos_token_id")
# Settings for training, for speed or for the form of the output.
_INERT = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop|jitter_noise|loss_coef|initializer_range|dtype)|output_.*"
    r"|(pad|bos)_token_id|use_cache|cache_implementation|pretraining_tp|return_dict|architectures"
    r"|transformers_version|id2label|label2id|problem_type|chunk_size_feed_forward"
)
_READ_BY_NAME = re.compile(r"""attr\([\w.]*config, ["'](\w+)|config\.(\w+)""")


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
        "config": _settings(model),
    }


def _settings(model: Any) -> dict[str, Any]:
    """Each setting that the config's class declares or the model's code reads; None if unset."""
    text = model.config.get_text_config(decoder=True)
    values = {name: v for name, v in model.config.to_dict().items() if not isinstance(v, dict)}
    values |= text.to_dict()
    names = {"model_type", "per_layer_config", *(field.name for field in fields(text))}
    for file in {inspect.getmodule(type(part)) for part in model.modules()} | {masking_utils}:
        names |= _read_in(file)
    kept = {name: values.get(name) for name in sorted(names) if not _INERT.fullmatch(name)}
    # As run.json will give them back.
    return json.loads(json.dumps(kept, default=str), parse_constant=str)


@cache
def _read_in(file: Any) -> frozenset[str]:
    lines = linecache.getlines(getattr(file, "__file__", ""))
    return frozenset(a or b for a, b in _READ_BY_NAME.findall("".join(lines)))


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
