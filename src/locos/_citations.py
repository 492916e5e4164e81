"""Where each statement of one answer came from."""

from collections.abc import Mapping, Sequence
from typing import Any


class Citations(dict[str, Any]):
    """A line of what ``locos cite`` writes: ``answer``, ``passage_scores`` and ``statements``.

    A notebook shows it as a page.
    """

    def __init__(self, cited: Mapping[str, Any], passages: Sequence[str], question: str) -> None:
        super().__init__(cited)
        self._asked = {"passages": list(passages), "question": question}

    def _repr_html_(self) -> str:
        from locos._report.citations import citations_html
        from locos._report.formatting import framed

        return framed(citations_html([self._asked | self]), "The sources of the answer")
