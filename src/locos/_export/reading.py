"""Loading a ranking of heads from a file, and checking it against a model."""

import os
from collections.abc import Iterable
from pathlib import Path

from locos._errors import InputError
from locos._export.parsing import HeadFile, parse
from locos._heads import Head, Shape
from locos._probes.formats import read_text

PATTERN_FILE = "full_attention_heads.tsv"


class Ranking(list[Head]):
    """Heads, best first, from a file in ``format``. If ``is_kv``, they are KV heads."""

    def __init__(self, heads: Iterable[Head], format: str, is_kv: bool = False) -> None:
        super().__init__(heads)
        self.format = format
        self.is_kv = is_kv

    def top(self, k: int) -> "Ranking":
        """The best ``k`` heads."""
        if not 0 <= k <= len(self):
            raise InputError(
                f"k = {k}, but this {self.format} file holds {self._count()}; "
                f"choose 0 to {len(self)}."
            )
        return Ranking(self[:k], self.format, self.is_kv)

    def __repr__(self) -> str:
        best = ", ".join(map(str, self[:10])) + (", ..." if len(self) > 10 else "")
        return f"<Ranking of {self._count()} from {self.format}: {best}>"

    def _count(self) -> str:
        return f"{len(self)} {'KV ' * self.is_kv}head{'s' * (len(self) != 1)}"


def load_heads(path: str | os.PathLike[str], shape: Shape | None = None) -> Ranking:
    """Read a head file of any known format, in the order that its own tool would give.

    With a model's ``shape``, a file for another model is refused and each KV head becomes the
    query heads that it serves.
    """
    file = Path(path)
    if file.is_dir() and not (file / PATTERN_FILE).is_file():
        raise InputError(
            f"Cannot read heads from {file}: it is a folder without DuoAttention's {PATTERN_FILE}."
            "\nName a file; a run keeps its rankings in scores/<detector>.csv."
        )
    text = read_text(file / PATTERN_FILE if file.is_dir() else file)
    try:
        parsed = parse(text)
    except InputError as error:
        raise InputError(f"Cannot read heads from {file}: {error}") from None
    if shape is None:
        return Ranking(parsed.best_first, parsed.format, parsed.kv)
    heads = _fit(parsed, shape, file)
    return Ranking(_query_heads(heads, shape) if parsed.kv else heads, parsed.format)


def _fit(parsed: HeadFile, shape: Shape, file: Path) -> list[Head]:
    """The file's heads without its padding, if the file can be meant for this model."""
    counts = shape.kv_heads if parsed.kv else shape.query_heads
    real = {Head(layer, head) for layer, count in enumerate(counts) for head in range(count)}
    named = set(parsed.best_first)
    layers, width = (max(column) + 1 for column in zip(*named, strict=True))
    layers = parsed.layers or layers
    is_rectangle = (layers, width) == (shape.layers, max(counts))
    foreign = named - real - (parsed.zeros if is_rectangle else set())
    kind = "KV head" if parsed.kv else "head"
    if foreign:
        difference = f"The model has no {kind} {max(foreign)}, counted from 0."
    elif parsed.whole and real - named:
        difference = f"The file lacks {kind} {min(real - named)}."
    elif parsed.layers not in (None, shape.layers):
        difference = "They differ in depth."
    else:
        return [head for head in parsed.best_first if head in real]

    theirs = f"{layers} layers x {width} {kind}s"
    if not parsed.whole:
        theirs = f"at least {theirs}"
    elif without := layers - len({head.layer for head in named}):
        theirs += f", {without} layers without attention"
    raise InputError(
        f"{file} is for a model of {theirs}, but this model has {shape}.\n"
        f"{difference} Use a file made for this model."
    )


def _query_heads(kv_heads: Iterable[Head], shape: Shape) -> list[Head]:
    served: dict[Head, list[Head]] = {}
    for head in shape.heads:
        served.setdefault(Head(head.layer, shape.kv_head(head)), []).append(head)
    return [head for kv_head in kv_heads for head in served[kv_head]]
