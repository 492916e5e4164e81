"""Writing an ablation into a model's weights, so that any runtime reproduces it."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from locos._ablation import Ablation
from locos._errors import InputError
from locos._model.ablation import Means, ablating, site_of
from locos._model.decoding.engine import Engine
from locos._model.loading import auto_class
from locos._model.structure import linear
from locos._model.structure.sites import Site
from locos._model.structure.tracing import relative_error, sample_tokens

# The config's switch for biases on the attention projections, where a family has one.
_BIAS_SWITCH = "attention_bias"


class Baker:
    """Checks at once that the weights can hold the ablation; ``save`` changes them for good."""

    def __init__(self, engine: Engine, ablation: Ablation) -> None:
        self._engine, self._ablation, self._model = engine, ablation, engine.tap.model
        self._sites = {
            layer.index: site_of(layer, ablation)
            for layer in engine.anatomy.layers
            if any(head.layer == layer.index for head in ablation.heads)
        }
        parts = [layer.output.module for layer in engine.anatomy.layers]
        adapted = getattr(self._model, "_hf_peft_config_loaded", False)
        if adapted or not all(map(linear.is_plain, parts)):
            raise InputError("Quantised or adapted weights cannot be edited. Merge them first.")
        if any(parameter.is_meta for parameter in self._model.parameters()):
            raise InputError("Offloaded weights cannot be edited. Use --device cpu.")
        lacking = [
            s.module for s in self._sites.values() if getattr(s.module, "bias", None) is None
        ]
        self.new_biases = self._switchable_biases() if ablation.needs_means and lacking else []
        if ablation.needs_means and not set(lacking) <= set(self.new_biases):
            raise self._refusal("a mean needs a bias, and this architecture has none there")

    def save(self, folder: Path, tokenizer: Any, means: Means | None) -> None:
        with ablating(self._engine.anatomy, self._ablation, means):
            expected = self._logits()
        for module in self.new_biases:
            module.bias = nn.Parameter(module.weight.new_zeros(module.out_features))
        if self.new_biases:
            setattr(self._model.config.get_text_config(decoder=True), _BIAS_SWITCH, True)
        for index, site in self._sites.items():
            heads = [head.head for head in self._ablation.heads if head.layer == index]
            _bake(site, heads, None if means is None else means[index][heads].flatten())
        if not relative_error(self._logits(), expected) <= self._engine.anatomy.tolerance:
            raise self._refusal("the edited weights do not give the ablated logits")
        self._model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def _logits(self) -> Tensor:
        tokens = torch.tensor([sample_tokens(self._model, 16)], device=self._engine.tap.device)
        return self._model(input_ids=tokens, use_cache=False).logits

    def _switchable_biases(self) -> list[Any]:
        """The projections that would have a bias if the config asked for one."""
        config = copy.deepcopy(self._model.config)
        if getattr(config.get_text_config(decoder=True), _BIAS_SWITCH, True):
            return []
        setattr(config.get_text_config(decoder=True), _BIAS_SWITCH, True)
        with torch.device("meta"):
            biased = auto_class(config).from_config(config, attn_implementation="eager")
        added = sorted(biased.state_dict().keys() - self._model.state_dict().keys())
        return [self._model.get_submodule(name.removesuffix(".bias")) for name in added]

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{type(self._model).__name__} cannot hold {self._ablation.mode} in its weights: "
            f"{cause}.\nUse --mode output-zero, which every model can hold."
        )


def _bake(site: Site, heads: list[int], mean: Tensor | None) -> None:
    module: Any = site.module
    columns = [head * site.stride + offset for head in heads for offset in range(site.width)]
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if site.is_input:
        if mean is not None:
            module.bias += (weight[:, columns].float() @ mean.to(weight.device)).to(weight)
        weight[:, columns] = 0
    elif len(weight) >= site.heads * site.stride:
        # A projection's rows, or the gains of a norm that spans all heads.
        weight[columns] = 0
        if getattr(module, "bias", None) is not None:
            module.bias[columns] = 0 if mean is None else mean.to(weight)
