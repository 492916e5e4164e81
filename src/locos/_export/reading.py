"""Read a ranking of heads from any tool's file. The format is recognised from the content."""

import csv
import io
import json
import os
import re
import reprlib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import yaml

from locos._data.formats import read_text
from locos._errors import InputError
from locos._heads import Head, Shape

# The scores in a DuoAttention folder.
PATTERN_FILE = "full_attention_heads.tsv"
# Only JSON holds scores by trial; every other format is a few bytes a head.
MAX_TEXT_CHARACTERS = 4 * 2**20

_INDEX = re.compile(r"[0-9]{1,5}")
_HEAD = re.compile(rf"({_INDEX.pattern})-({_INDEX.pattern})")
_UNKNOWN = (
    "it is in no known format.\nExpected csv, retrieval-head, headkv, duoattention, qrhead, "
    "compresskv, core, locos-json, or a list such as `13-18, 8-11`."
)


@dataclass(frozen=True)
class _HeadFile:
    """A parsed file, with what it tells about the model that it was made for."""

    format: str
    best_first: list[Head]
    # Whether the file lists every head of a model, and so tells that model's shape.
    whole: bool = False
    # The model's number of layers, if the file names them all.
    layers: int | None = None
    kv: bool = False
    # Heads scored exactly 0. Rectangular formats use 0 as padding for heads that do not exist.
    zeros: frozenset[Head] = frozenset()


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
        noun = "KV head" if self.is_kv else "head"
        return f"1 {noun}" if len(self) == 1 else f"{len(self)} {noun}s"


def load_heads(path: str | os.PathLike[str], model: Any = None) -> Ranking:
    """Heads, best first, from a file of any known format.

    With a loaded ``model``, a file for another shape is refused and KV heads become query heads.
    """
    if model is None:
        return read_heads(path)
    from locos._model.checks import verified

    with verified(model) as engine:
        return read_heads(path, engine.structure.shape)


def read_heads(path: str | os.PathLike[str], shape: Shape | None = None) -> Ranking:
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
        parsed = _parse(text)
    except InputError as error:
        raise InputError(f"Cannot read heads from {file}: {error}") from None
    if shape is None:
        return Ranking(parsed.best_first, parsed.format, parsed.kv)
    heads = _fit(parsed, shape, file)
    if parsed.kv:
        heads = [shape.heads[index] for kv_head in heads for index in shape.kv_groups[kv_head]]
    return Ranking(heads, parsed.format)


def _fit(parsed: _HeadFile, shape: Shape, file: Path) -> list[Head]:
    """The file's heads without padding. Refuses a file that was made for another shape."""
    grid = shape.kv if parsed.kv else shape
    in_model, in_file = set(grid.heads), set(parsed.best_first)
    layers, width = (max(column) + 1 for column in zip(*in_file, strict=True))
    layers = parsed.layers or layers
    is_rectangle = (layers, width) == (shape.layers, max(grid.query_heads))
    foreign = in_file - in_model - (parsed.zeros if is_rectangle else set())
    kind = "KV head" if parsed.kv else "head"
    if foreign:
        difference = f"The model has no {kind} {max(foreign)}, counted from 0."
    elif parsed.whole and in_model - in_file:
        difference = f"The file lacks {kind} {min(in_model - in_file)}."
    elif parsed.layers not in (None, shape.layers):
        difference = "They differ in depth."
    else:
        return [head for head in parsed.best_first if head in in_model]

    theirs = f"{layers} layers x {width} {kind}s"
    if not parsed.whole:
        theirs = f"at least {theirs}"
    elif without := layers - len({head.layer for head in in_file}):
        theirs += f", {without} layers without attention"
    raise InputError(
        f"{file} is for a model of {theirs}, but this model has {shape}.\n"
        f"{difference} Use a file made for this model."
    )


def _parse(text: str) -> _HeadFile:
    """An InputError's message continues the sentence "Cannot read heads from FILE: "."""
    try:
        is_json = re.match(r"\s*[\[{]", text)
        parsed = _from_json(_decode_json(text)) if is_json else _from_text(text)
    except RecursionError:
        raise InputError("it is nested too deeply to be a head file.") from None
    if not parsed.best_first:
        raise InputError("it holds no heads.")
    _require_distinct(parsed.best_first)
    return parsed


def _decode_json(text: str) -> Any:
    def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_distinct(key for key, _ in pairs)
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=distinct_keys)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its JSON is malformed ({error}).") from None


def _from_json(data: list[Any] | dict[str, Any]) -> _HeadFile:
    if isinstance(data, list):
        if data and all(_is_pair(entry) and isinstance(entry[0], str) for entry in data):
            return _by_score("qrhead", [(_head(name), _number(score)) for name, score in data])
        return _HeadFile("list", [_head(entry) for entry in data])
    if "attn_head_set" in data:
        return _from_qrhead(data)
    if isinstance(data.get("scores"), dict):
        return _by_mean("locos-json", data["scores"])
    if all(_INDEX.fullmatch(key) for key in data):
        return _from_compresskv(data)
    if any(_HEAD.fullmatch(key) for key in data):
        per_trial = any(isinstance(value, list) for value in data.values())
        return _by_mean("retrieval-head" if per_trial else "core", data)
    raise InputError(_UNKNOWN)


def _from_text(text: str) -> _HeadFile:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"it is not JSON, and {len(text):,} characters are too many for a list.")
    lines = [kept for line in text.splitlines() if (kept := line.partition("#")[0].strip())]
    if any("attn_head_set" in line for line in lines):
        return _from_qrhead(_decode_yaml(text))
    words = " ".join(lines).replace(",", " ").split()
    if not words or _HEAD.fullmatch(words[0]):
        return _HeadFile("list", [_head(word) for word in words])
    if {"layer", "head"} <= {name.strip('" ') for name in lines[0].split(",")}:
        return _from_csv("\n".join(lines))
    if _is_float(lines[0].split("\t")[0]):
        return _from_duoattention([line.split("\t") for line in lines])
    raise InputError(_UNKNOWN)


def _decode_yaml(text: str) -> Any:
    try:
        # BaseLoader builds only strings, lists and dicts: no tag is run, no merge key expanded.
        return yaml.load(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"its YAML is malformed{where}.") from None


def _from_qrhead(config: object) -> _HeadFile:
    names = config.get("attn_head_set") if isinstance(config, dict) else None
    if not isinstance(names, str):
        raise InputError('attn_head_set must be one string, such as "13-18,8-11".')
    return _HeadFile("qrhead", [_head(name) for name in names.replace(",", " ").split()])


def _from_csv(text: str) -> _HeadFile:
    try:
        rows = list(csv.DictReader(io.StringIO(text), restval="", skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"its CSV is malformed ({error}).") from None
    heads = [_head([row.get("layer"), row.get("head")]) for row in rows]
    if not rows or "score" not in rows[0]:
        return _HeadFile("csv", heads)
    scores = (_cell(row["score"]) for row in rows)
    parsed = _by_score("csv", list(zip(heads, scores, strict=True)))
    # A rank column marks an exported selection, which can look like a small whole model.
    return replace(parsed, whole=False) if "rank" in rows[0] else parsed


def _from_duoattention(rows: list[list[str]]) -> _HeadFile:
    if len({len(row) for row in rows}) > 1:
        raise InputError("its rows differ in length; DuoAttention has a column for each KV head.")
    scored = [
        (Head(layer, kv_head), min(max(_cell(cell), 0.0), 1.0))
        for layer, row in enumerate(rows)
        for kv_head, cell in enumerate(row)
    ]
    return replace(_by_score("duoattention", scored), whole=True, kv=True)


def _from_compresskv(data: Mapping[str, Any]) -> _HeadFile:
    layers = []
    for layer in sorted(data, key=int):
        if not isinstance(data[layer], list):
            raise InputError(f"layer {layer} should hold a list of heads, best first.")
        layers.append([_head([layer, head]) for head in data[layer]])
    # The file ranks heads within each layer, so take every layer's first, then its second, ...
    heads = [head for place in zip_longest(*layers) for head in place if head is not None]
    every_layer = all(str(layer) in data for layer in range(len(data)))
    return _HeadFile("compresskv", heads, _fills_grid(heads), len(data) if every_layer else None)


def _by_mean(format: str, scores: Mapping[str, Any]) -> _HeadFile:
    scored = []
    for name, value in scores.items():
        head, trials = _head(name), value if isinstance(value, list) else [value]
        if not trials:
            raise InputError(f"head {head} has no scores.")
        with np.errstate(all="ignore"):
            mean = np.mean([_number(trial) for trial in trials])
        scored.append((head, _number(float(mean))))
    return _by_score(format, scored)


def _by_score(format: str, scored: Sequence[tuple[Head, float]]) -> _HeadFile:
    heads = [head for head, _ in sorted(scored, key=lambda pair: -pair[1])]
    zeros = frozenset(head for head, score in scored if score == 0)
    return _HeadFile(format, heads, whole=_fills_grid(heads), zeros=zeros)


def _fills_grid(heads: Sequence[Head]) -> bool:
    """Whether each layer in ``heads`` has at least two, numbered from 0 without a gap."""
    counts = Counter(head.layer for head in heads)
    return all(counts[layer] > max(head, 1) for layer, head in heads)


def _head(entry: Any) -> Head:
    is_flat_pair = _is_pair(entry) and all(isinstance(part, int | str) for part in entry)
    name = f"{entry[0]}-{entry[1]}" if is_flat_pair else entry
    match = _HEAD.fullmatch(name.strip()) if isinstance(name, str) else None
    if match is None:
        raise InputError(f"{reprlib.repr(name)} is not a head; write layer-head, as in 3-7.")
    return Head(int(match[1]), int(match[2]))


def _is_pair(entry: object) -> TypeGuard[list[Any]]:
    return isinstance(entry, list) and len(entry) == 2


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _cell(text: str) -> float:
    return _number(float(text) if _is_float(text) else text)


def _number(value: Any) -> float:
    # The comparison is false for NaN, and exact for an integer too large to be a float.
    if type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return float(value)
    raise InputError(f"a score is {reprlib.repr(value)}, but scores must be finite numbers.")


def _require_distinct(entries: Iterable[object]) -> None:
    for entry, count in Counter(entries).items():
        if count > 1:
            raise InputError(f"it names {reprlib.repr(str(entry))} {count} times; keep one.")
