"""Cited answers as an HTML page that needs no network."""

from collections.abc import Mapping, Sequence
from typing import Any

from locos._report.formatting import render


def citations_html(rows: Sequence[Mapping[str, Any]]) -> str:
    """Each row is a line of citations, together with its ``question`` and ``passages``."""
    # Many rows may be about one long text.
    texts: dict[str, int] = {}
    shown = [
        {**row, "passages": [texts.setdefault(text, len(texts)) for text in row["passages"]]}
        for row in rows
    ]
    return render("citations.html", data={"rows": shown, "texts": list(texts)})
