"""Writing an ablation into a model's weights, so that any runtime reproduces it."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from locos._errors import InputError, warn
from locos._files import staged_folder
from locos._model.edits import Means, Replace, hook_point_of
from locos._model.engine import Engine
from locos._model.loading import auto_class
from locos._model.modules import (
    HookPoint,
    is_plain_linear,
    relative_error,
)
from locos._names import Ablation

# The config's switch for biases on the attention projections, where a family has one.
_BIAS_SWITCH = "attention_bias"
# By model type, the projections that get a bias in vLLM 0.35 when that switch is on.
_VLLM_BIASES = {
    **dict.fromkeys(("llama", "gemma2", "gemma3_text", "granite"), ("query", "output")),
    "qwen3": ("query",),
}
# Serving engines need these beside a vision wrapper, even for text.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_CHECK_LENGTH = 16
_NOTE = "locos_ablation.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def is_checkpoint(folder: Path) -> bool:
    """Whether locos wrote these weights. It saves its note last, so newer ones are the user's."""
    note, weights = folder / _NOTE, folder.glob("*.safetensors")
    return note.is_file() and all(w.stat().st_mtime <= note.stat().st_mtime for w in weights)


def require_holdable(engine: Engine, ablation: Ablation) -> None:
    """Refuse an ablation that this model's weights cannot express."""
    _new_biases(engine, ablation)


def write_checkpoint(
    engine: Engine,
    tokenizer: Any,
    ablation: Ablation,
    means: Callable[[], Means],
    note: dict[str, Any],
    path: Path,
) -> bool:
    """Edit the weights in place and save them. Returns whether attention biases were switched on.

    ``means`` is called only if the ablation needs them and the weights can express it. ``note``
    names the ``model`` and its ``revision``, and is saved with the weights.
    """
    model: Any = engine.hook.model
    config, new_biases = model.config.get_text_config(decoder=True), _new_biases(engine, ablation)
    edit = Replace.of(ablation, means() if ablation.needs_means else None)
    with engine.ablating(ablation, edit.means):
        expected = engine.hook.sample_logits(_CHECK_LENGTH)
    for module in new_biases:
        module.bias = nn.Parameter(module.weight.new_zeros(module.out_features))
        setattr(config, _BIAS_SWITCH, True)
    for layer, hook_point in edit.hook_points(engine.structure.layers):
        heads = [*edit.by_layer[layer.index]]
        _bake(hook_point, heads, edit.means[layer.index][heads].flatten() if edit.means else None)
    error = relative_error(engine.hook.sample_logits(_CHECK_LENGTH), expected)
    if not error <= engine.structure.tolerance:
        raise _refusal(engine, ablation, "the edited weights do not give the ablated logits")
    note = note | {"mode": ablation.label, "heads": list(map(str, ablation.heads))}
    with staged_folder(path) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for name in _PROCESSOR_FILES if config is not model.config else ():
            with suppress(OSError):
                file = cached_file(model.name_or_path, name, revision=note.get("revision"))
                if file:
                    (folder / name).write_bytes(Path(file).read_bytes())
        (folder / _NOTE).write_text(json.dumps(note, indent=2) + "\n")
        # Earlier weights under other names could be loaded in place of these.
        for old in [file for name in _WEIGHTS for file in path.glob(name)]:
            if not (folder / old.name).exists():
                old.unlink()
    if ablation.needs_means and (new_biases or config.model_type in _VLLM_BIASES):
        _warn_of_other_engines(config.model_type, ablation)
    return bool(new_biases)


def _new_biases(engine: Engine, ablation: Ablation) -> list[Any]:
    """The projections that must be given a bias. Refuses weights that cannot hold the ablation."""
    model, layers = engine.hook.model, engine.structure.layers
    adapted = getattr(model, "_hf_peft_config_loaded", False)
    if adapted or not all(is_plain_linear(layer.output.module) for layer in layers):
        raise InputError("Quantised or adapted weights cannot be edited. Merge them first.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("Offloaded weights cannot be edited. Use --device cpu.")
    edited = [x for x in layers if any(head.layer == x.index for head in ablation.heads)]
    modules = [hook_point_of(layer, ablation).module for layer in edited]
    lacking = {module for module in modules if getattr(module, "bias", None) is None}
    if not (ablation.needs_means and lacking):
        return []
    switchable = _switchable_biases(model)
    if not lacking <= set(switchable):
        raw = all(x.raw_query and x.raw_query.module in switchable for x in edited)
        cause = "a mean needs a bias, and this architecture has none there"
        raise _refusal(engine, ablation, cause, raw and ablation.hook_point == "query")
    return switchable


def _switchable_biases(model: Any) -> list[Any]:
    """The projections that would have a bias if the config asked for one."""
    config = copy.deepcopy(model.config)
    if getattr(config.get_text_config(decoder=True), _BIAS_SWITCH, True):
        return []
    setattr(config.get_text_config(decoder=True), _BIAS_SWITCH, True)
    with torch.device("meta"):
        biased = auto_class(config).from_config(config, attn_implementation="eager")
    added = sorted(biased.state_dict().keys() - model.state_dict().keys())
    return [model.get_submodule(name.removesuffix(".bias")) for name in added]


def _bake(hook_point: HookPoint, heads: list[int], mean: Tensor | None) -> None:
    """Zero the heads' weights at the hook point, and put their mean into its bias."""
    module = cast(Any, hook_point.module)
    columns = [head * hook_point.stride + at for head in heads for at in range(hook_point.width)]
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if hook_point.is_input:
        if mean is not None:
            module.bias += (weight[:, columns].float() @ mean.to(weight.device)).to(weight)
        weight[:, columns] = 0
    elif len(weight) >= hook_point.heads * hook_point.stride:
        # A projection's rows, or the gains of a norm that spans all heads.
        weight[columns] = 0
        if getattr(module, "bias", None) is not None:
            module.bias[columns] = 0 if mean is None else mean.to(weight)


def _warn_of_other_engines(model_type: str, ablation: Ablation) -> None:
    built = _VLLM_BIASES.get(model_type)
    if built is not None and ablation.hook_point.removeprefix("raw_") in built:
        return
    means = "".join(f"{hook_point}-mean, " for hook_point in built or ())
    warn(
        f"The mean is stored as a bias, which transformers reads. For {model_type}, vLLM "
        f"{'drops' if built else 'may drop'} that bias silently, as may SGLang and others, "
        f"and then puts zero in place of the mean. In vLLM, {means}query-zero and output-zero hold."
    )


def _refusal(engine: Engine, ablation: Ablation, cause: str, or_raw: bool = False) -> InputError:
    return InputError(
        f"{type(engine.hook.model).__name__} cannot hold {ablation.mode} in its weights: {cause}.\n"
        f"{'Add --raw-query, which also moves other heads, or use' if or_raw else 'Use'} "
        "--mode output-zero, which every model can hold."
    )
