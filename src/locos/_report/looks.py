"""One look for each method, in every figure.

The colours come from the Okabe-Ito and Tol sets, or lie near them, and show on white and on black.
No set of 20 colours is safe for every reader, so markers and dashes tell methods apart as well.
"""

from collections.abc import Iterable
from itertools import cycle
from typing import Literal, NamedTuple

from locos._run.records import INTACT

# The page swaps this for its own text colour, which follows the reader's theme.
INK = "#1f2329"
GREY = "#8a8f98"
POSITIVE, NEGATIVE = "#d55e00", "#0072b2"


class Look(NamedTuple):
    colour: str
    marker: str
    dashes: Literal["-", "--", "-.", ":"] = "-"
    hatch: str = ""


_METHODS = {
    "locos": Look(POSITIVE, "o"),
    "attention": Look(NEGATIVE, "s"),
    "wu": Look("#009e73", "^"),
    "dla": Look("#cc79a7", "D"),
    "locos-exact": Look("#e69f00", "P"),
    "locos-lens": Look("#aa4499", "X"),
    "locos-total": Look("#ee3377", "*"),
    "contrastive": Look("#56b4e9", "<"),
    "window": Look("#999933", ">"),
    "headkv-r2": Look("#44aa99", "p"),
    "srh": Look("#a6761d", "h"),
    "qr": Look("#cc6677", "d"),
    "patching": Look("#6699cc", "H"),
    "atp": Look("#ee8866", "8"),
    "consensus": Look("#117733", "*"),
    "wu-strict": Look("#66aa55", "1"),
    "bottom": Look("#8866cc", "v"),
    "random": Look(GREY, "x", "--"),
    "layer-random": Look("#a89274", "+", "-.", "xxx"),
    INTACT: Look(INK, "o"),
}
_SPARE_COLOURS = ("#33bbee", "#ccbb44", "#ee6677", "#228833", "#aa3377")
_SPARE_MARKERS = ("1", "2", "3", "4")


def looks(names: Iterable[str]) -> dict[str, Look]:
    """A method keeps its colour on another probe set (``wu@niah``); files take spare colours."""
    spare = zip(cycle(_SPARE_COLOURS), cycle(_SPARE_MARKERS))
    chosen = {}
    for name in sorted(set(names)):
        method, at, _ = name.partition("@")
        if method not in _METHODS:
            chosen[name] = Look(*next(spare))
        elif at:
            chosen[name] = Look(_METHODS[method].colour, next(spare)[1], ":", "///")
        else:
            chosen[name] = _METHODS[method]
    return chosen
