"""The faster matrix kernel changes neither results nor the model."""

import pytest
import torch

from locos._model.attention.kernels import has_wide_kernel, wide_products

from support.tiny import tiny_model
from support.tiny_trials import assert_close, detect, expected

pytestmark = pytest.mark.skipif(not has_wide_kernel(), reason="this CPU has no AVX-512")


@pytest.mark.parametrize("bias", [False, True])
def test_products_and_gradients_equal_the_plain_ones(bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(300, 257, bias=bias)
    inputs = torch.randn(1, 300, 7, requires_grad=True)

    def results():
        outputs = layer(inputs.mT).clamp_(max=1)
        return outputs, torch.autograd.grad(outputs.sin().sum(), inputs)

    with wide_products(layer):
        assert "forward" in vars(layer)
        found = results()
    assert "forward" not in vars(layer)
    torch.testing.assert_close(found, results())


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next"])
def test_scores_equal_the_plain_ones(family, tokenizer, monkeypatch):
    monkeypatch.setattr("locos._model.attention.kernels._LARGE", 0)
    model = tiny_model(family)
    assert_close(detect(model, tokenizer), expected(model, tokenizer))
