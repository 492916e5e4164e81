"""What each mode of ablation puts in the place of a head."""

from typing import get_args

import pytest
import torch

import locos
from locos._names import Mode

from support import oracle
from support.tiny import tiny_model, tiny_tokenizer

PROMPT = list(range(10, 30))


@torch.no_grad()
def inside(model, layer):
    """A layer's values and its heads' outputs on the prompt, as [position, head, width]."""
    attention, seen = model.model.layers[layer].self_attn, {}
    with (
        attention.v_proj.register_forward_hook(lambda *call: seen.update(values=call[2])),
        attention.o_proj.register_forward_pre_hook(lambda _, args: seen.update(heads=args[0])),
    ):
        oracle.logits(model, PROMPT)
    return (seen[name].view(len(PROMPT), -1, attention.head_dim) for name in ("values", "heads"))


def test_query_zero_gives_the_mean_of_the_visible_values_and_output_zero_gives_0():
    model = tiny_model()
    with locos.ablated(model, ["1-3"], "query-zero"):
        values, heads = inside(model, 1)
    visible = torch.arange(1, len(PROMPT) + 1)[:, None]
    torch.testing.assert_close(heads[:, 3], values[:, 1].cumsum(0) / visible)
    with locos.ablated(model, ["1-3"], "output-zero"):
        _, heads = inside(model, 1)
    assert not heads[:, 3].any()


@pytest.mark.parametrize("mode", get_args(Mode))
def test_ablating_a_head_leaves_its_neighbours_alone_and_no_hook_behind(mode):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    config = model.config
    assert config.head_dim != config.hidden_size // config.num_attention_heads
    _, before = inside(model, 1)
    ablated = locos.ablated(model, ["1-2"], mode, tokenizer=tokenizer, calibration=["It rained."])
    with pytest.raises(ZeroDivisionError), ablated:
        _, during = inside(model, 1)
        raise ZeroDivisionError
    assert (during != before).any(-1).any(0).tolist() == [False, False, True, False]
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    assert torch.equal(list(inside(model, 1))[1], before)
