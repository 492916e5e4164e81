"""Each statement's verdict and citations, and the answer with its [n] marks.

A statement's candidates are its sources and the sentences that best cover its words. If together
they entail it, the fewest that still do are its citations.
"""

import math
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from locos._cite.answers import Statement, sentences_of, statements_of
from locos._cite.checker import Checker, Judgement
from locos._cite.records import Query
from locos._text.replies import stems
from locos._text.words import ungrouped

THRESHOLD = 0.5
MATCHES, SOURCES = 3, 2

_TRAILING_ZEROS = regex.compile(r"(?<=(?<![\d.])\d+)(?:\.0+|(\.\d*[1-9])0+)(?!\.?\d)")
# Marks go before this, at the end of a statement.
_FULL_STOP = regex.compile(r"(?<![\s\\])[\p{Sentence_Terminal}:]*$|$")


class Outcome(NamedTuple):
    verdict: str
    support: float | None = None
    # Indices of the sentences that support the statement, or that contradict it.
    sentences: Sequence[int] = ()
    # The passages that the answer's own marks may rightly name.
    passages: frozenset[int] = frozenset()


# Yields (premise, claim) pairs and is sent their judgements, so that many can share a batch.
Search = Generator[list[tuple[str, str]], list[Judgement], Outcome]


def check_support(
    checker: Checker | None,
    queries: Sequence[Query],
    used: Sequence[Sequence[Sequence[Mapping[str, Any]]]],
) -> list[dict[str, Any]]:
    """``marked`` and ``statements`` for each query. ``used`` has each statement's ``sources``."""
    rows = [
        (Evidence(query), statements_of(query.answer or "", query.passages)) for query in queries
    ]
    searches = [
        _search(checker, evidence, statement, sources, is_alone=len(statements) == 1)
        for (evidence, statements), own in zip(rows, used, strict=True)
        for statement, sources in zip(statements, own, strict=True)
    ]
    outcomes = iter(_run(checker, searches))
    return [_result(evidence, [(s, next(outcomes)) for s in own]) for evidence, own in rows]


class Evidence:
    """The sentences of a query's passages."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.places = [
            (n, span) for n, text in enumerate(query.texts) for span in sentences_of(text)
        ]
        self.texts = [query.passages[n].text[start:end] for n, (start, end) in self.places]
        self.words = [
            set(stems(_same_numbers(f"{query.passages[n].title or ''} {text}")))
            for (n, _), text in zip(self.places, self.texts, strict=True)
        ]
        self.counts = Counter(word for words in self.words for word in words)

    def candidates(self, claim: str, sources: Sequence[int], among: Sequence[int]) -> list[int]:
        """Best first. Each match covers the most words that those before it lack, by IDF."""
        left, found = set(stems(claim)), list[int]()
        weights = {
            w: math.log((len(self.texts) + 1) / self.counts[w]) for w in left if self.counts[w]
        }
        for _ in range(MATCHES):
            gains = {n: sum(weights[word] for word in sorted(left & self.words[n])) for n in among}
            if not gains[best := max(gains, key=gains.__getitem__)]:
                break
            found.append(best)
            left -= self.words[best]
        return list(dict.fromkeys([*found, *[n for n in sources if n in among][:SOURCES]]))

    def premise(self, chosen: Sequence[int]) -> str:
        parts, previous = [], None
        for n in sorted(chosen):
            passage = self.places[n][0]
            if passage != previous and (title := self.query.passages[passage].title):
                parts.append(f"{title}:")
            parts.append(self.texts[n])
            previous = passage
        return _same_numbers(" ".join(parts))

    def citation(self, n: int) -> dict[str, Any]:
        passage, (start, end) = self.places[n]
        _, name, title = self.query.passages[passage]
        place = {"passage": passage, "id": name, "title": title, "start": start, "end": end}
        return place | {"text": self.texts[n]}


def _same_numbers(text: str) -> str:
    """3.50 as 3.5 and 4,812 as 4812, since checkers compare digits as text."""
    return _TRAILING_ZEROS.sub(r"\1", ungrouped(text))


def _search(
    checker: Checker | None,
    evidence: Evidence,
    statement: Statement,
    sources: Sequence[Mapping[str, Any]],
    is_alone: bool,
) -> Search:
    if checker is None or statement.kind != "claim":
        return Outcome(statement.kind if checker else "unchecked")
    if not evidence.texts:
        return Outcome("unsupported", 0.0)
    claim, every = _same_numbers(statement.claim), range(len(evidence.texts))
    used = [
        n
        for s in sources
        for n in every
        if evidence.places[n][0] == s["passage"]
        and evidence.places[n][1][0] <= s["start"] < evidence.places[n][1][1]
    ]
    ranked = evidence.candidates(claim, used, every) or [0]
    if not (
        checker.fits(claim)
        and checker.knows_language(claim)
        and checker.knows_language(evidence.premise(ranked))
    ):
        return Outcome("unchecked")
    tries = [ranked[:size] for size in range(1, len(ranked) + 1)]
    judged = yield [(evidence.premise(each), claim) for each in tries]
    support = max(each.entailment for each in judged)
    if support < THRESHOLD:
        against = next(
            (t for t, j in zip(tries, judged, strict=True) if j.contradiction >= THRESHOLD), ()
        )
        return Outcome("contradicted" if against else "unsupported", support, against)
    cited = next(t for t, j in zip(tries, judged, strict=True) if j.entailment >= THRESHOLD)
    return Outcome("supported", support, cited, frozenset(evidence.places[n][0] for n in cited))


def _run(checker: Checker | None, searches: Sequence[Search]) -> list[Outcome]:
    """Advance all the searches together, with one call of the checker for each round."""
    outcomes, judged = dict[int, Outcome](), dict[tuple[str, str], Judgement]()
    asked: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while asked:
        for n, pairs in list(asked.items()):
            try:
                asked[n] = searches[n].send(pairs and [judged[pair] for pair in pairs])
            except StopIteration as done:
                outcomes[n] = done.value
                del asked[n]
        new = list({pair: None for pairs in asked.values() for pair in pairs if pair not in judged})
        if new and checker:
            judged.update(zip(new, checker.judge(new), strict=True))
    return [outcomes[n] for n in range(len(searches))]


def _result(evidence: Evidence, checked: Sequence[tuple[Statement, Outcome]]) -> dict[str, Any]:
    answer, statements, marked, done = evidence.query.answer or "", [], "", 0
    for statement, (verdict, support, sentences, passages) in checked:
        (start, end), is_judged = statement.span, support is not None
        listed = [evidence.citation(n) for n in sorted(sentences)]
        citations = listed if verdict == "supported" else []
        marks = [
            {"text": answer[a:b], "start": a, "end": b, "passage": n}
            | {"right": n in passages if is_judged else None}
            for (a, b), named in statement.marks
            for n in named
        ]
        statements.append(
            {"text": answer[start:end], "start": start, "end": end, "verdict": verdict}
            | {"support": support, "supported": verdict == "supported" if is_judged else None}
            | {
                "citations": citations,
                "contradictions": [] if citations else listed,
                "marks": marks,
            }
        )
        if is_judged:
            marked += answer[done:start] + _with_marks(answer, statement, citations)
            done = end
    return {"marked": marked + answer[done:], "statements": statements}


def _with_marks(answer: str, statement: Statement, citations: Sequence[Mapping[str, Any]]) -> str:
    """The statement with the marks of its citations in place of its own."""
    text, (at, end) = "", statement.span
    for (start, stop), _ in statement.marks:
        text, at = text + answer[at:start].rstrip(" "), stop
    text = (text + answer[at:end]).strip()
    # With spaces between them, since Markdown may read [1][2] as a link.
    marks = "".join(dict.fromkeys(f" [{each['passage'] + 1}]" for each in citations))
    return _FULL_STOP.sub(lambda stop: marks + stop[0], text, count=1)
