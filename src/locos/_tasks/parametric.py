"""Questions without a context, which a model answers from its weights."""

import gzip
from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import islice, product
from operator import add, mul, sub

from pydantic import Json

from locos._errors import InputError
from locos._probes.hub import HubDataset, PublishedRow, Spec, Text, read_records
from locos._probes.probe import Framing, Probe
from locos._probes.splits import scrambled
from locos._probes.words import mentions
from locos._tasks.graders import exact
from locos._tasks.task import Task, with_chance
from locos._trials.replies import MAX_NEW_TOKENS

TRIALS = 200
POPQA = HubDataset("akariasai/PopQA", "098765c79ea10a2cb19c828324e33281b8336ec0")
SYSTEM = "Reply with the answer alone: a name, a number or a few words. Do not write a sentence."

# The question, then the gold and its aliases.
_Item = tuple[str, tuple[str, ...]]

_WHERE = "Which country is the city of {} in?"
_CITY_EXAMPLES = {"Lyon": "France", "Cusco": "Peru", "Mombasa": "Kenya", "Chiang Mai": "Thailand"}
# The usual English name first, where GeoNames has another or there are several.
_COUNTRIES = {
    "AE": ("United Arab Emirates", "the United Arab Emirates", "UAE"),
    "CD": ("Democratic Republic of the Congo", "Democratic Republic of Congo", "DR Congo", "DRC"),
    "CG": ("Republic of the Congo", "Republic of Congo", "Congo"),
    "CI": ("Ivory Coast", "Côte d'Ivoire", "Cote d'Ivoire"),
    "CN": ("China", "People's Republic of China"),
    "CZ": ("Czech Republic", "Czechia"),
    "GB": ("United Kingdom", "the United Kingdom", "UK"),
    "HK": ("China", "Hong Kong"),
    "KR": ("South Korea", "Republic of Korea", "Korea"),
    "MM": ("Myanmar", "Burma"),
    "NL": ("Netherlands", "the Netherlands"),
    "PH": ("Philippines", "the Philippines"),
    "TR": ("Turkey", "Türkiye"),
    "US": ("United States", "the United States", "United States of America", "USA", "US", "U.S."),
}
_SUM_EXAMPLES = (
    ("What is (4 + 7) - 2?", "9"),
    ("What is (3 * 8) + 5?", "29"),
    ("What is (2 - 9) + 4?", "-3"),
    ("What is (8 - 1) * 6?", "42"),
)
_POPQA_EXAMPLES = (
    ("Who wrote Middlemarch?", "George Eliot"),
    ("Which city is the seat of Kenya's government?", "Nairobi"),
    ("What did Claude Monet do for a living?", "painter"),
    ("Which sport did Steffi Graf play?", "tennis"),
)


class _PopQA(PublishedRow):
    question: Text
    subj: str = ""
    obj: Text
    s_pop: float
    o_pop: float
    possible_answers: Json[list[str]] | list[str]


def cities(spec: Spec, trials: int | None, seed: int) -> Task:
    _require_bare(spec)
    examples = tuple((_WHERE.format(city), country) for city, country in _CITY_EXAMPLES.items())
    return _task(spec, _largest_cities(), examples, trials)


def arithmetic(spec: Spec, trials: int | None, seed: int) -> Task:
    _require_bare(spec)
    digits, signs = range(10), {"+": add, "-": sub, "*": mul}
    items = [
        (f"What is ({a} {inner} {b}) {outer} {c}?", (str(signs[outer](signs[inner](a, b), c)),))
        for a, inner, b, outer, c in product(digits, signs, digits, signs, digits)
    ]
    return _task(spec, scrambled(items, lambda item: item[0], seed), _SUM_EXAMPLES, trials)


def popqa(spec: Spec, trials: int | None, seed: int) -> Task:
    spec.require_one_of("popqa")
    rows = read_records(POPQA.file("test.tsv", spec), _PopQA, "PopQA")
    # A famous object does not make its obscure subject known, so both have to be popular.
    ranked = sorted(rows, key=lambda row: -max(row.s_pop, 1) * max(row.o_pop, 1))
    # "The capital of" is asked both ways round.
    pairs: dict[frozenset[str], _Item] = {}
    for row in ranked:
        answers = tuple(dict.fromkeys([row.obj, *filter(str.strip, row.possible_answers)]))
        pairs.setdefault(frozenset([row.subj or row.question, row.obj]), (row.question, answers))
    return _task(spec, pairs.values(), _POPQA_EXAMPLES, trials)


def _require_bare(spec: Spec) -> None:
    if spec.options or spec.path:
        raise InputError(f"{spec.family} takes no option and no path. Write just {spec.family}.")


def _largest_cities() -> Iterator[_Item]:
    """From a table of GeoNames' facts, which scripts/cities.py makes."""
    table = gzip.decompress((files("locos._tasks") / "cities.tsv.gz").read_bytes()).decode()
    for name, code, country in (line.split("\t") for line in table.splitlines()):
        answers = _COUNTRIES.get(code) or (country,)
        # "Mexico City" could be answered by copying.
        if not mentions(name, answers):
            yield _WHERE.format(name), answers


def _task(
    spec: Spec, items: Iterable[_Item], examples: tuple[tuple[str, str], ...], trials: int | None
) -> Task:
    framing = Framing(after="{question}", system=SYSTEM, examples=examples)
    trials = trials or TRIALS
    # Chance comes from the usual number of questions even if fewer are asked: few overstate it.
    fresh = islice(_unasked(items, set(dict(examples))), max(trials, TRIALS))
    probes = [
        Probe(
            id=f"{spec.family}-{number}",
            text="",
            question=question,
            answers=answers,
            evidence=(),
            group=question,
            kind=spec.family,
            framing=framing,
        )
        for number, (question, answers) in enumerate(fresh)
    ]
    if not probes:
        raise InputError(f"{spec.path} has only the example questions. Give it others.")
    return Task(spec.name, with_chance(probes)[:trials], exact, MAX_NEW_TOKENS, "line")


def _unasked(items: Iterable[_Item], asked: set[str]) -> Iterator[_Item]:
    for question, answers in items:
        if question not in asked:
            asked.add(question)
            yield question, answers


LOADERS = {loader.__name__: loader for loader in (cities, arithmetic, popqa)}
