"""Attention in tiles equals attention over every key."""

import pytest
import torch

from locos._model.attention.tiles import FEW_ROWS, Tiler, attend_by_group, grouped

HEADS, KV_HEADS, ROWS, KEYS = 6, 2, 300, 900


def packed_mask(masks):
    """Five texts after a common start. With several masks, each head hides some more keys."""
    text = torch.randint(5, (KEYS,)).sort().values.roll(ROWS // 2)
    text[-ROWS:] = text[-ROWS:].sort().values
    own = torch.arange(KEYS) == torch.arange(KEYS)[-ROWS:, None]
    visible = (text[-ROWS:, None] == text) | (torch.arange(KEYS) < 20)
    visible = visible.tril(KEYS - ROWS) & (torch.rand(1, masks, ROWS, KEYS) < 0.9) | own
    return torch.where(visible, torch.randn(visible.shape), torch.finfo(torch.float32).min)


@pytest.mark.parametrize("masks", [1, HEADS])
@pytest.mark.parametrize("seed", range(5))
def test_tiles_give_the_plain_result_from_fewer_keys(masks, seed):
    torch.manual_seed(seed)
    query, (key, value) = torch.randn(1, HEADS, ROWS, 8), torch.randn(2, 1, KV_HEADS, KEYS, 8)
    tiler = Tiler()
    for mask in (packed_mask(masks), packed_mask(masks)):
        keys, values = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (key, value))
        plain = (0.3 * query @ keys.mT + mask).softmax(-1) @ values
        torch.testing.assert_close(
            tiler.attend(query, key, value, mask, 0.3), plain.transpose(1, 2)
        )
        tiles = tiler._tiles(mask, HEADS // KV_HEADS)
        computed = sum((t.rows.stop - t.rows.start) * t.mask.shape[-1] for t in tiles)
        assert computed < 0.6 * ROWS * KEYS


@pytest.mark.parametrize("masks", [1, HEADS])
def test_a_tile_of_many_rows(masks):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, HEADS, ROWS, 8), torch.randn(2, 1, KV_HEADS, KEYS, 8)
    mask = torch.randn(1, masks, ROWS, KEYS)
    plain = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, enable_gqa=True
    )
    torch.testing.assert_close(Tiler().attend(query, key, value, mask, None), plain.transpose(1, 2))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("rows", [1, FEW_ROWS])
def test_few_rows_as_an_accelerator_takes_them(rows, dtype, error):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, HEADS, rows, 8), torch.randn(2, 1, KV_HEADS, KEYS, 8)
    mask = torch.randn(1, 1, rows, KEYS)
    plain = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, enable_gqa=True
    )
    inputs = (x.to(dtype) for x in (query, key, value, grouped(mask, HEADS // KV_HEADS)))
    assert (attend_by_group(*inputs, None) - plain.transpose(1, 2)).abs().max() < error
