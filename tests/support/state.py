"""All that a call could leave changed, in a model and in the process."""

import random

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from locos._model.loading import weights_hash


def state(model):
    modules = [
        (m.training, sorted(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks))
        for m in model.modules()
    ]
    configs = [m.config for m in model.modules() if hasattr(m, "config")]
    return {
        "modules": modules,
        "weights": weights_hash(model),
        "gradients": [(p.requires_grad, p.grad) for p in model.parameters()],
        "configs": [(c._attn_implementation, sorted(vars(c))) for c in configs],
        "config": model.config.to_dict(),
        "registries": [sorted(AttentionInterface()), sorted(AttentionMaskInterface())],
        "random": [
            torch.get_rng_state().tolist(),
            np.random.get_state()[1:3][1],
            random.getstate(),
        ],
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
        "grad mode": torch.is_grad_enabled(),
    }
