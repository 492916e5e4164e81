"""Trials binned by prompt length or by depth: a mask for each bin that has any, by its label."""

import numpy as np
from numpy.typing import ArrayLike

# Prompts that were built to one length differ by up to this ratio.
_ONE_LENGTH = 1.25
_MOST_LENGTHS = 6
_LENGTH_RANGES = 4
# With five, each depth of a grid of 0, 25, 50, 75 and 100% has a bin of its own.
_DEPTHS = 5


def length_bins(prompt_tokens: ArrayLike) -> dict[str, np.ndarray]:
    """A bin for each length that prompts were built to, or else equal steps of log length."""
    tokens = np.maximum(prompt_tokens, 1)
    sizes = np.unique(tokens)
    lengths = np.split(sizes, np.flatnonzero(sizes[1:] > 1.1 * sizes[:-1]) + 1)
    if len(lengths) <= _MOST_LENGTHS and all(own[-1] <= _ONE_LENGTH * own[0] for own in lengths):
        return {f"{float(f'{own[-1]:.2g}'):,.0f}": np.isin(tokens, own) for own in lengths}
    index = np.digitize(tokens, np.geomspace(sizes[0], sizes[-1], _LENGTH_RANGES + 1)[1:-1])
    masks = [index == i for i in np.unique(index)]
    return {f"{tokens[mask].min():,}–{tokens[mask].max():,}": mask for mask in masks}


def depth_bins(depths: ArrayLike) -> dict[str, np.ndarray]:
    index = np.minimum(np.multiply(depths, _DEPTHS).astype(int), _DEPTHS - 1)
    step = 100 // _DEPTHS
    return {f"{i * step}–{(i + 1) * step}%": index == i for i in np.unique(index)}
