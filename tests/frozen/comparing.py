"""Results as plain JSON values, and their comparison with the stored ones."""

import math
from pathlib import Path

import numpy as np

EXPECTED = Path(__file__).parent / "expected"
# Of the largest number in the same array or column, and absolute.
RELATIVE, ABSOLUTE = 1e-4, 2e-6
PROSE = {"advice", "descriptions", "reason", "recommendation"}
WARNINGS = {"warnings", "ablation_warnings"}
OF_THE_MACHINE = {
    "commands",
    "config",
    "config_hash",
    "seconds",
    "state",
    "versions",
    "weights_hash",
}


def plain(value):
    """Without prose, and with tables by column. Of warnings, only their number is kept."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {
            str(name): len(item) if name in WARNINGS else plain(item)
            for name, item in value.items()
            if name not in PROSE | OF_THE_MACHINE
        }
    if hasattr(value, "layer"):
        return str(value)
    if isinstance(value, list | tuple):
        if value and all(isinstance(row, dict) and row.keys() == value[0].keys() for row in value):
            return plain({name: [row[name] for row in value] for name in value[0]})
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else str(value)
    return value.replace(f"{Path.cwd()}/", "") if isinstance(value, str) else value


def differences(found, expected, where="", scale=0.0):
    """A line for each place where the two differ. Only floats have a tolerance."""
    if isinstance(expected, dict) and isinstance(found, dict):
        if odd := found.keys() ^ expected.keys():
            yield f"{where}: only one side has {sorted(odd)}"
        # The bounds of an interval are as exact as the value between them.
        beside = _largest([expected.get(name) for name in ("value", "score")])
        for name in (name for name in expected if name in found):
            least = beside if name in ("ci_low", "ci_high") else 0.0
            yield from differences(found[name], expected[name], f"{where}/{name}", least)
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        scale = max(scale, _largest(expected))
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{where}[{index}]", scale)
    elif isinstance(expected, float) and isinstance(found, int | float):
        if not np.isclose(found, expected, rtol=RELATIVE, atol=RELATIVE * scale + ABSOLUTE):
            yield f"{where}: {found}, not {expected}"
    elif found != expected:
        yield f"{where}: {found!r:.300}, not {expected!r:.300}"


def _largest(value):
    if isinstance(value, list):
        return max(map(_largest, value), default=0.0)
    return abs(value) if isinstance(value, float) else 0.0
