"""The faster kernels change neither results nor the model."""

from itertools import product

import pytest
import torch

from locos._model.kernels import FEW_ROWS, fused_attention, grouped, has_wide_kernel, wide_products

from support.tiny import tiny_model
from support.tiny_trials import assert_close, detect, expected

needs_avx512 = pytest.mark.skipif(not has_wide_kernel(), reason="this CPU has no AVX-512")


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("rows", [1, 5, FEW_ROWS + 1, 200])
def test_attention_equals_the_plain_product(rows, dtype, error):
    torch.manual_seed(0)
    query, key = torch.randn(1, 6, rows, 8), torch.randn(1, 2, 200, 8)
    causal = torch.full((rows, 200), -torch.inf).triu(201 - rows)
    masks = None, torch.randn(1, 1, rows, 200), torch.randn(1, 6, rows, 200)
    for mask, value in product(masks, [torch.randn(1, 2, 200, width) for width in (8, 4)]):
        keys, values = (x.repeat_interleave(3, dim=1) for x in (key, value))
        plain = (0.3 * query @ keys.mT + (causal if mask is None else mask)).softmax(-1) @ values
        given = (x if x is None else x.to(dtype) for x in (query, key, value, grouped(mask, 3)))
        assert (fused_attention(*given, 0.3) - plain).abs().max() < error


@pytest.mark.parametrize("kv_heads", [1, 2, 6])
@pytest.mark.parametrize("rows", [1, 5, FEW_ROWS + 1, 200])
def test_keys_are_neither_copied_nor_given_a_head_stride_of_zero(rows, kv_heads, monkeypatch):
    """With that stride, CUDA's memory-efficient kernel can read the wrong row of a mask."""
    attend, given = torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, key, value, *rest, **options):
        given.extend((key, value))
        return attend(query, key, value, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    query, key = torch.randn(1, 6, rows, 8, requires_grad=True), torch.randn(1, kv_heads, 200, 8)
    for mask in None, torch.randn(1, 1, rows, 200), torch.randn(1, 6, rows, 200):
        fused_attention(query, key, key, grouped(mask, 6 // kv_heads), None)
    assert len(given) == 6
    assert all(x.stride(1) and x.data_ptr() == key.data_ptr() for x in given)


@needs_avx512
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


@needs_avx512
@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_scores_equal_the_plain_ones(family, tokenizer, monkeypatch):
    monkeypatch.setattr("locos._model.kernels._LARGE", 0)
    model = tiny_model(family)
    assert_close(detect(model, tokenizer), expected(model, tokenizer))
