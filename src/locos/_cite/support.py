"""Each statement's verdict and citations, and the answer with its [n] marks.

A statement's candidates are its sources and the sentences that best cover its words. If together
they entail it, the fewest that still do are its citations.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import regex

from locos._cite.answers import THINKING, Statement, sentences_of, statements_of
from locos._cite.checker import Checker, Judgement
from locos._cite.records import Query
from locos._text.replies import stems
from locos._text.words import ungrouped

THRESHOLD = 0.5
# At this support, no wider premise is tried.
_SURE = 0.98
# Added to the log-odds of entailment: the first if the premise has all of the claim's words, the
# second if it lacks most of them or a number. Chosen on the data that docs/results.md names.
_OWN_WORDS, _NEW_WORDS, _MOSTLY = 4.0, -3.0, 2 / 3
# For a phrase, whose words are in the premise whether or not it answers the question.
_PHRASE = -1.0
# A sentence is cited only if support falls by more than this without it.
_NEEDED = 0.2

_STOP_WORDS = (
    "a an the of to in on at by for with as and or that this it its he she they is are was were be "
    "been has have had do does did who what when where which why how s"
)
_TRAILING_ZEROS = regex.compile(r"(?<=(?<![\d.])\d+)(?:\.0+|(\.\d*[1-9])0+)(?!\.?\d)")
# Marks go before this, at the end of a statement.
_FULL_STOP = regex.compile(r"(?<![\s\\])[\p{Sentence_Terminal}:]*$|$")
# Marks, here as \0, that end a clause, and are neither an index nor a noun as in "see [1]".
_TRAILING = regex.compile(
    r"(?i)(?:^|[a-z_]\d*|\(\)|\b(?:the|of|to|in|at|by|from|per|see|and|or|is|are) +)\0(?: *\0)*"
    r"(*SKIP)(*FAIL)|(?: *\0)++(?=[*_ ]*(?:[\p{Terminal_Punctuation}|]|$))"
)
# Footnotes, link definitions or a list that give the answer's numbers a meaning of their own.
_OWN_SOURCES = regex.compile(
    r"(?ims)^ *\[\^?\d+\]:|(\[\d+\]).*^[-* ]*\1 +\S"
    r"|^[#* ]*(?:source|reference|citation)s?[-:*\s]*(?:\[\d+\]|\d+[.)]) +[^\s\[]+\w"
)
_YES_OR_NO = regex.compile(r"(?i)\W*(?:(?:yes|sure|of course|absolutely)\b|no\W*[,:;—–])")


class Outcome(NamedTuple):
    verdict: str
    support: float | None = None
    # Indices of the sentences that support the statement, or that contradict it.
    sentences: Sequence[int] = ()
    # The passages that the answer's own marks may rightly name.
    passages: Collection[int | None] = ()


class Premise(NamedTuple):
    support: float
    sentences: list[int]
    contradicts: bool
    # Of the claim's words, the share that it lacks.
    lacking: float


T = TypeVar("T")
# Yields a (premise, claim) pair and is sent its judgement, so that many searches share a batch.
Search = Generator[tuple[str, str], Judgement, T]


def check_support(
    checker: Checker | None,
    queries: Sequence[Query],
    used: Sequence[Sequence[Sequence[Mapping[str, Any]]]],
) -> list[dict[str, Any]]:
    """``marked`` and ``statements`` for each query. ``used`` has each statement's ``sources``."""
    rows = list(map(Evidence, queries))
    searches = [
        _search(checker, evidence, statement, sources)
        for evidence, own in zip(rows, used, strict=True)
        for statement, sources in zip(evidence.statements, own, strict=True)
    ]
    outcomes = iter(_run(checker, searches))
    return [_result(row, [next(outcomes) for _ in row.statements]) for row in rows]


class Evidence:
    """A query's statements, and the sentences of its passages, each known by its index."""

    def __init__(self, query: Query) -> None:
        self.query, self.statements = query, statements_of(query.answer or "", query.passages)
        self.places = [
            (n, *span) for n, text in enumerate(query.texts) for span in sentences_of(text)
        ]
        self.texts = [query.passages[n].text[start:end] for n, start, end in self.places]
        self.words = [_words(self.premise([n])) for n in range(len(self.texts))]
        self.counts = Counter(word for words in self.words for word in words)

    def premises(self, claim: str, sources: list[int], among: Sequence[int]) -> list[list[int]]:
        """Ever more candidates, best first: one, three, then five with sources and neighbours."""
        left, matches = _words(claim), list[int]()
        idf = {w: math.log((len(self.texts) + 1) / (self.counts[w] or 1)) for w in left}
        while among and len(matches) < 5:  # Each covers most of what those before it lack.
            gains = {n: math.fsum(idf[word] for word in left & self.words[n]) for n in among}
            if not gains[best := max(gains, key=gains.__getitem__)]:
                break
            matches.append(best)
            left -= self.words[best]
        sources = [n for n in sources if n in among][:2]
        # A neighbour may say what "it" is.
        near = [
            other
            for n in (matches + sources)[:2]
            for other in (n - 1, n + 1)
            if other in among and self.places[other][0] == self.places[n][0]
        ]
        widest = list(dict.fromkeys(matches + sources + near))
        return [each for each in (matches[:1], matches[:3], sources[:1], widest) if each]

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
        passage, start, end = self.places[n]
        _, name, title = self.query.passages[passage]
        place = {"passage": passage, "id": name, "title": title, "start": start, "end": end}
        return place | {"text": self.texts[n]}


def _same_numbers(text: str) -> str:
    """3.50 as 3.5 and 4,812 as 4812, since checkers compare digits as text."""
    return _TRAILING_ZEROS.sub(r"\1", ungrouped(text))


def _words(text: str) -> set[str]:
    """Stems of content words. A decimal is one word, so that 5.3 is not 3.5."""
    return set(stems(regex.sub(r"(?<=\d)\.(?=\d)", "point", text))) - set(stems(_STOP_WORDS))


def _search(
    checker: Checker | None,
    evidence: Evidence,
    statement: Statement,
    sources: Sequence[Mapping[str, Any]],
) -> Search[Outcome]:
    if checker is None or statement.kind in ("no-claim", "unchecked"):
        return Outcome(statement.kind if checker else "unchecked")
    claim, every = _same_numbers(statement.claim), range(len(evidence.texts))
    is_phrase, question = statement.kind == "phrase", _same_numbers(evidence.query.question)
    texts = [claim]
    if claim.count(" ") < 5:  # A few words may not show their language.
        texts.append(" ".join([question * is_phrase, *(s.claim for s in evidence.statements)]))
    if is_phrase and question:
        claim = f'The answer to "{question}" is {claim.removesuffix(".")}.'
    used = [evidence.places.index((s["passage"], s["start"], s["end"])) for s in sources]
    premises = evidence.premises(claim, used, every)
    texts += map(evidence.premise, premises[:1])
    if every and not (checker.fits(claim) and all(map(checker.knows_language, texts))):
        return Outcome("unchecked")
    weigh = partial(_weighed, evidence, claim, is_phrase)
    tried = yield from _until_sure(weigh, premises)
    best = max(tried, default=Premise(0.0, [], False, 1.0))
    if best.support < THRESHOLD:
        if against := [each for each in tried if each.contradicts]:
            closest = min(against, key=lambda each: each.lacking)
            return Outcome("contradicted", best.support, closest.sentences)
        return Outcome("unsupported", best.support)
    cited = best.sentences
    for n in reversed(best.sentences):
        fewer = [other for other in cited if other != n]
        if fewer and (yield from weigh(fewer)).support >= max(THRESHOLD, best.support - _NEEDED):
            cited = fewer
    # A yes or no answers the question, so sentences about something else do not support it.
    asked = _words(question) - _words(f"I we you my can {evidence.premise(cited)}")
    is_reply = _YES_OR_NO.match(evidence.query.answer or "", statement.span[0])
    if is_reply and asked and not regex.match(r"(?i)wh|how", question):
        return Outcome("unchecked")
    # A mark is also right if it names another passage that says the same.
    right: set[int | None] = {evidence.places[n][0] for n in cited}
    for passage in {n for mark in statement.marks for n in mark.passages} - right:
        own = [n for n in every if evidence.places[n][0] == passage]
        tried = yield from _until_sure(weigh, evidence.premises(claim, used, own))
        right |= {passage for each in tried if each.support >= THRESHOLD}
    return Outcome("supported", best.support, cited, right)


def _until_sure(
    weigh: Callable[[list[int]], Search[Premise]], premises: list[list[int]]
) -> Search[list[Premise]]:
    tried = list[Premise]()
    for sentences in premises:
        tried.append((yield from weigh(sentences)))
        if tried[-1].support >= _SURE:
            break
    return tried


def _weighed(
    evidence: Evidence, claim: str, is_phrase: bool, sentences: list[int]
) -> Search[Premise]:
    """Entailment models doubt many true claims, so a claim's new words count as well."""
    entailment, contradiction = yield evidence.premise(sentences), claim
    words = _words(claim)
    new = words.difference(*(evidence.words[n] for n in sentences))
    share = len(new) / max(len(words), 1)
    novelty = 1 if any(word[0].isdigit() for word in new) else min(share / _MOSTLY, 1)
    shift = _PHRASE if is_phrase else _OWN_WORDS + novelty * (_NEW_WORDS - _OWN_WORDS)
    # Shared words are no sign of truth unless the checker rules out a contradiction.
    weight = math.exp(min(shift, 0) if contradiction is None or contradiction > 0.5 else shift)
    support = weight * entailment / (weight * entailment + 1 - entailment)
    # Entailment models also call a claim about something else a contradiction.
    return Premise(support, sentences, (contradiction or 0) > 0.5 and share <= 0.5, share)


def _run(checker: Checker | None, searches: Sequence[Search[Outcome]]) -> list[Outcome]:
    """Advance all the searches together, with one call of the checker for each round."""
    outcomes, judged = dict[int, Outcome](), dict[Any, Any]({None: None})
    asked: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while asked:
        if checker and (new := [p for p in dict.fromkeys(asked.values()) if p not in judged]):
            judged.update(zip(new, checker.judge(new), strict=True))
        for n, pair in list(asked.items()):
            try:
                asked[n] = searches[n].send(judged[pair])
            except StopIteration as done:
                outcomes[n] = done.value
                del asked[n]
    return [outcomes[n] for n in range(len(searches))]


def _result(evidence: Evidence, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    answer, statements, marked, done = evidence.query.answer or "", [], "", 0
    is_ours = not _OWN_SOURCES.search(THINKING.sub("", answer))
    for statement, outcome in zip(evidence.statements, outcomes, strict=True):
        verdict, support, sentences, passages = outcome
        (start, end), is_judged = statement.span, support is not None
        listed = [evidence.citation(n) for n in sorted(sentences)]
        citations = listed if verdict == "supported" else []
        marks = [
            {"text": answer[a:b], "start": a, "end": b, "passage": n if is_ours else None}
            | {"right": n in passages if is_judged and is_ours else None}
            for (a, b), named, _ in statement.marks
            for n in named
        ]
        place = {"text": answer[start:end], "start": start, "end": end}
        supported = verdict == "supported" if is_judged else None
        judged = {"verdict": verdict, "support": support, "supported": supported}
        reasons = {"citations": citations, "contradictions": [] if citations else listed}
        statements.append(place | judged | reasons | {"marks": marks})
        if is_judged and is_ours:
            marked += answer[done:start] + _with_marks(answer, statement, citations)
            done = end
    return {"marked": marked + answer[done:], "statements": statements}


def _with_marks(answer: str, statement: Statement, citations: Sequence[Mapping[str, Any]]) -> str:
    """The statement with the marks of its citations in place of its plain, trailing ones."""
    masked = answer.replace("\0", " ")
    for start, end in (mark.span for mark in statement.marks if mark.is_plain):
        masked = masked[:start] + "\0" * (end - start) + masked[end:]
    (first, last), text = statement.span, answer[slice(*statement.span)]
    for run in reversed([*_TRAILING.finditer(masked[first:last])]):
        text = text[: run.start()] + text[run.end() :]
    wanted = dict.fromkeys(f"[{each['passage'] + 1}]" for each in citations)
    kept = [own for mark in statement.marks if (own := answer[slice(*mark.span)]) in text]
    # With spaces between them, since Markdown may read [1][2] as a link.
    marks = "".join(f" {mark}" for mark in wanted if mark not in kept)
    return _FULL_STOP.sub(lambda stop: marks + stop[0], text.strip(), count=1)
