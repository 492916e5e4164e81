"""Score vectors laid out by layer and head."""

import numpy as np

from locos._heads import Shape


def head_grid(values: np.ndarray, shape: Shape) -> np.ndarray:
    """[layers, query heads], with NaN where a layer has no such head."""
    grid = np.full((shape.layers, max(shape.query_heads)), np.nan)
    grid[tuple(np.array(shape.heads).T)] = values
    return grid


def kv_grid(values: np.ndarray, shape: Shape) -> np.ndarray:
    """[layers, KV heads]: the mean over the query heads that share each."""
    grid = np.full((shape.layers, max(shape.kv_heads)), np.nan)
    for layer, row in enumerate(head_grid(values, shape)):
        if groups := shape.kv_heads[layer]:
            grid[layer, :groups] = row[: shape.query_heads[layer]].reshape(groups, -1).mean(axis=1)
    return grid


def peak(values: np.ndarray) -> float:
    """The end of a scale that is symmetric about 0, and never of no width."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
