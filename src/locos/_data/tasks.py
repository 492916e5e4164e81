"""Question sets that ablated models are graded on. A task is one loader and one grader."""

import gzip
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from itertools import chain, islice, product
from operator import add, mul, sub
from pathlib import Path
from typing import Any, NamedTuple, get_args

import regex
from pydantic import Field, Json

from locos._data.fields import ReadOptions
from locos._data.files import Rows, probes_with_rows
from locos._data.formats import plain
from locos._data.published import (
    HubDataset,
    PublishedRow,
    Spec,
    Text,
    has_ruler_outputs,
    passages,
    read_records,
)
from locos._errors import InputError, warn
from locos._text.encoding import Encoder
from locos._text.probe import Framing, Probe, scrambled, shortened
from locos._text.replies import MAX_NEW_TOKENS, Stop, is_correct, short_answer
from locos._text.words import fold, mentions, words

Grade = Callable[[str, Probe], bool]


@dataclass(frozen=True)
class Task:
    name: str
    probes: list[Probe]
    grade: Grade
    max_new_tokens: int
    stop: Stop
    # The user's own rows by probe id, which a custom grader is given. Empty for built-in tasks.
    rows: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # A hash of the content, so that a run notices when a task's name covers other questions.
    hash: str = ""


def is_task(spec: str) -> bool:
    return Spec.family_of(spec) in LOADERS


def load_task(spec: str, trials: int | None, seed: int) -> Task:
    """Asking for more trials keeps the earlier ones, up to all that the task has."""
    parsed = Spec.parse(spec)
    return LOADERS[parsed.family](parsed, trials, seed)


def fitting(task: Task, length: int, encoder: Encoder, trials: int | None) -> list[Probe]:
    """The first questions that can be shortened to ``length`` tokens, equally many of each kind."""
    unlimited = replace(encoder, limit=None)

    def excess(probe: Probe) -> int:
        return len(unlimited.encode(probe).tokens) - length

    def of_kind(kind: str) -> Iterator[Probe]:
        short = (shortened(p, excess(p), encoder.measure) for p in task.probes if p.kind == kind)
        return (probe for probe in short if excess(probe) <= 0)

    kinds = map(of_kind, dict.fromkeys(probe.kind for probe in task.probes))
    if probes := list(islice(chain.from_iterable(zip(*kinds, strict=False)), trials)):
        return probes
    raise InputError(
        f"No question of {task.name} fits in {length} tokens. Raise --ablation-lengths, or leave "
        "it out of --tasks."
    )


def _with_chance(probes: Sequence[Probe]) -> list[Probe]:
    """Set each probe's chance to the accuracy of always giving the commonest answer."""
    counts = Counter(answer for probe in probes for answer in set(map(fold, probe.answers)))
    chance = max(counts.values()) / len(probes)
    return [replace(probe, chance=chance) for probe in probes]


# --- Graders ---

_TAGGED = regex.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", regex.I | regex.S)
_PUNCTUATION = regex.compile(r"[[:punct:]]")
_ARTICLE = regex.compile(r"\b(?:an?|the)\b")
_NOT_CODE = regex.compile(r"\s*(?:$|```|#|//)")
# The least ambiguous pattern first: a bare "A" may just begin a sentence.
_CHOICES = [
    regex.compile(rf"(?<={lead})[A-D]\b") for lead in (r"(?i:answer)(?: is)?\W*", r"\(", r"\b")
]


def exact(reply: str, probe: Probe) -> bool:
    """The reply equals an answer, ignoring case, emphasis and what follows its full stop."""
    return _bare(short_answer(reply, probe) or reply) in map(_bare, probe.answers)


def contains(reply: str, probe: Probe) -> bool:
    """An answer is a substring of the reply, once both are normalised."""
    predicted = _normalised(reply)
    return any(answer and answer in predicted for answer in map(_normalised, probe.answers))


def tagged(reply: str, probe: Probe) -> bool:
    """As ``contains``, on the last tagged answer or, if there is none, on the whole reply."""
    return contains([reply, *_TAGGED.findall(reply)][-1], probe)


def lacks_tag(task: str, reply: str) -> bool:
    """Whether a reply was asked to tag its answer and did not, so that all of it was searched."""
    return is_task(task) and STEPS in task.split(":") and not _TAGGED.search(reply)


def contains_all(reply: str, probe: Probe) -> bool:
    """Every answer is a substring of the reply."""
    return all(fold(answer) in fold(reply) for answer in probe.answers)


def overlaps(reply: str, probe: Probe) -> bool:
    """The reply names an answer, or its word-level F1 with one is above a half."""
    predicted = Counter(words(_normalised(reply)))
    golds = (Counter(words(_normalised(answer))) for answer in probe.answers)
    return mentions(reply, probe.answers) or any(
        4 * (predicted & gold).total() > predicted.total() + gold.total() for gold in golds
    )


def next_line(reply: str, probe: Probe) -> bool:
    """The reply's first line of code is the answer, ignoring whitespace."""
    lines = (line.split() for line in reply.splitlines() if not _NOT_CODE.match(line))
    return "".join(next(lines, [])) in ("".join(answer.split()) for answer in probe.answers)


def choice(reply: str, probe: Probe) -> bool:
    """The letter that the reply picks is the answer."""
    picked = next(filter(None, (form.search(reply) for form in _CHOICES)), None)
    return picked is not None and picked[0] in probe.answers


def _bare(text: str) -> str:
    return fold(text).strip("*_`").rstrip("*_`.")


def _normalised(text: str) -> str:
    plain = _PUNCTUATION.sub("", fold(text))
    # An answer may be nothing but an article.
    return " ".join(_ARTICLE.sub(" ", plain).split() or plain.split())


# --- Parametric tasks: questions without a context, which a model answers from its weights ---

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


class _Control(PublishedRow):
    question: Text
    answer: Text
    source: Text


class _PopQA(PublishedRow):
    question: Text
    subj: str = ""
    obj: Text
    s_pop: float
    o_pop: float
    possible_answers: Json[list[str]] | list[str]


def cities(spec: Spec, trials: int | None, seed: int) -> Task:
    examples = tuple((_WHERE.format(city), country) for city, country in _CITY_EXAMPLES.items())
    return _parametric_task(
        spec, _authors(spec, "city_country") or _largest_cities(), examples, trials
    )


def arithmetic(spec: Spec, trials: int | None, seed: int) -> Task:
    digits, signs = range(10), {"+": add, "-": sub, "*": mul}
    items = [
        (f"What is ({a} {inner} {b}) {outer} {c}?", (str(signs[outer](signs[inner](a, b), c)),))
        for a, inner, b, outer, c in product(digits, signs, digits, signs, digits)
    ]
    shuffled = _authors(spec, "arithmetic") or scrambled(items, lambda item: item[0], seed)
    return _parametric_task(spec, shuffled, _SUM_EXAMPLES, trials)


def popqa(spec: Spec, trials: int | None, seed: int) -> Task:
    spec.require_one_of("popqa")
    rows = read_records(POPQA.file("test.tsv", spec), _PopQA, "PopQA")
    # A famous object does not make its obscure subject known, so both have to be popular.
    ranked = sorted(rows, key=lambda row: -max(row.s_pop, 1) * max(row.o_pop, 1))
    # Keep one question for each pair: PopQA asks "the capital of" in both directions.
    pairs: dict[frozenset[str], _Item] = {}
    for row in ranked:
        answers = tuple(dict.fromkeys([row.obj, *filter(str.strip, row.possible_answers)]))
        pairs.setdefault(frozenset([row.subj or row.question, row.obj]), (row.question, answers))
    return _parametric_task(spec, pairs.values(), _POPQA_EXAMPLES, trials)


def _authors(spec: Spec, source: str) -> list[_Item]:
    """With a path, one source's rows of the control questions that the paper's authors publish."""
    spec.require_one_of(spec.family)
    rows = (
        read_records(spec.path, _Control, "aryopg/parametric-arithmetic-eval") if spec.path else []
    )
    items: list[_Item] = [(row.question, (row.answer,)) for row in rows if row.source == source]
    if rows and not items:
        raise InputError(f"{spec.path} has no rows whose source is {source}.")
    return items


def _largest_cities() -> Iterator[_Item]:
    """From a table of GeoNames' facts, which scripts/cities.py makes."""
    table = files("locos._data") / "built_in" / "cities.tsv.gz"
    for line in gzip.decompress(table.read_bytes()).decode().splitlines():
        name, code, country = line.split("\t")
        answers = _COUNTRIES.get(code) or (country,)
        # "Mexico City" could be answered by copying.
        if not mentions(name, answers):
            yield _WHERE.format(name), answers


def _parametric_task(
    spec: Spec, items: Iterable[_Item], examples: tuple[tuple[str, str], ...], trials: int | None
) -> Task:
    framing = Framing(after="{question}", system=SYSTEM, examples=examples)
    trials = trials or TRIALS
    # Chance is estimated on at least TRIALS questions, since a small sample overstates it.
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
    return Task(spec.name, _with_chance(probes)[:trials], exact, MAX_NEW_TOKENS, "line")


def _unasked(items: Iterable[_Item], asked: set[str]) -> Iterator[_Item]:
    for question, answers in items:
        if question not in asked:
            asked.add(question)
            yield question, answers


# --- Reading tasks: several facts from a context, answered at once or step by step ---

MUSIQUE = HubDataset("dgslibisey/MuSiQue", "c8f4f8c9465fb69d31a8eae894c3fd509c4ca321")
BABILONG = HubDataset("RMT-team/babilong", "ee0d588794c7ac098062ee0d247c733d62e94fe2")
STEPS = "steps"
STEPS_TOKENS = 8192

_PASSAGES = "Read these passages. The question after them needs facts from more than one.\n\n"
_STORY = "Read this account of what some people did. Its events are told in order.\n\n"
_BRIEFLY = "Give only the answer, in as few words as you can."
_IN_STEPS = (
    "Work it out one step at a time. "
    "Then end with your answer, in as few words as you can, between <answer> and </answer>."
)
_QA = regex.compile(r"qa(?:[1-9]|1[0-9]|20)")
_BUCKET = regex.compile(r"[0-9]+[kM]")


class _Paragraph(PublishedRow):
    title: str
    paragraph_text: str
    is_supporting: bool = False


class _Musique(PublishedRow):
    id: Text
    paragraphs: list[_Paragraph] = Field(min_length=1)
    question: Text
    answer: Text
    answer_aliases: list[str] = Field(default_factory=list)
    answerable: bool = True


class _Babilong(PublishedRow):
    input: Text
    question: Text
    target: Text


def musique(spec: Spec, trials: int | None, seed: int) -> Task:
    spec.require_one_of("musique", f"musique:{STEPS}")
    path = MUSIQUE.file("musique_ans_v1.0_dev.jsonl", spec)
    rows = [row for row in read_records(path, _Musique, "MuSiQue") if row.answerable]
    if not rows:
        raise InputError(f"{path} has no answerable question. Give MuSiQue's answerable file.")
    # The published file is sorted by the number of hops.
    chosen = scrambled(rows, lambda row: row.id, seed)[:trials]
    return _reading_task(spec, [_multi_hop(row, _framing(spec, _PASSAGES)) for row in chosen])


def babilong(spec: Spec, trials: int | None, seed: int) -> Task:
    framing = _framing(spec, _STORY)
    kinds = [_stories(path, kind, framing, seed) for kind, path in _babilong_files(spec).items()]
    # Interleaved, with equally many of each kind, so that the mean is the macro-average.
    return _reading_task(spec, list(chain.from_iterable(zip(*kinds, strict=False)))[:trials])


def _multi_hop(row: _Musique, framing: Framing) -> Probe:
    text, evidence = passages(
        (p.title, [(p.paragraph_text, p.is_supporting)]) for p in row.paragraphs
    )
    return Probe(
        id=row.id,
        text=text,
        question=row.question,
        answers=tuple(dict.fromkeys([row.answer, *filter(str.strip, row.answer_aliases)])),
        evidence=tuple(evidence),
        group=row.id,
        kind="musique",
        framing=framing,
    )


def _babilong_files(spec: Spec) -> dict[str, Path]:
    kinds = list(filter(_QA.fullmatch, spec.options))
    buckets = list(filter(_BUCKET.fullmatch, spec.options))
    if set(spec.options) - {*kinds, *buckets, STEPS} or len(buckets) > 1:
        raise InputError(
            f"There is no {spec.name}. babilong takes tasks from qa1 to qa20, one length and "
            f"{STEPS}, as in babilong:qa1:qa2:4k:{STEPS}."
        )
    if spec.path and not spec.path.is_dir():
        if len(kinds) > 1:
            raise InputError(f"{spec.name} needs a file for each task. Give their folder as PATH.")
        folder = spec.path.parent.name
        return {kinds[0] if kinds else folder if _QA.fullmatch(folder) else "babilong": spec.path}
    bucket = buckets[0] if buckets else "0k"
    return {qa: BABILONG.file(f"data/{qa}/{bucket}.json", spec) for qa in kinds or ["qa2", "qa3"]}


def _stories(path: Path, kind: str, framing: Framing, seed: int) -> list[Probe]:
    # Questions on one story form a group.
    groups: dict[str, str] = {}
    probes = [
        Probe(
            id=f"{kind}-{number}",
            text=row.input,
            question=row.question,
            answers=(row.target,),
            evidence=(),
            group=groups.setdefault(row.input, f"{kind}-{number}"),
            kind=kind,
            framing=framing,
        )
        for number, row in enumerate(read_records(path, _Babilong, "BABILong"))
    ]
    return scrambled(_with_chance(probes), lambda probe: probe.id, seed)


def _framing(spec: Spec, before: str) -> Framing:
    """The instruction comes last, so that both ways of asking share the context's tokens."""
    instruction = _IN_STEPS if STEPS in spec.options else _BRIEFLY
    return Framing(before, f"\n\nQuestion: {{question}}\n{instruction}")


def _reading_task(spec: Spec, probes: list[Probe]) -> Task:
    if STEPS in spec.options:
        return Task(spec.name, probes, tagged, STEPS_TOKENS, "never")
    return Task(spec.name, probes, contains, MAX_NEW_TOKENS, "line")


LOADERS = {each.__name__: each for each in (cities, arithmetic, popqa, musique, babilong)}


# --- The user's own rows. Those of RULER and LongBench keep their benchmark's rules ---


class _Rules(NamedTuple):
    """How one row is asked, and how its reply is graded."""

    grade: Grade
    max_new_tokens: int
    stop: Stop = "never"
    # Follows the question in the chat.
    instruction: str = ""


_PLAIN = _Rules(is_correct, MAX_NEW_TOKENS, "answer")
# A RULER row does not name its task, but its instruction gives it away.
_RULER = {
    "special magic": _Rules(contains_all, 128),
    "variable assignment": _Rules(contains_all, 30),
    "numbered list of words": _Rules(contains_all, 120),
    "coded text": _Rules(contains_all, 50),
    "the given documents": _Rules(contains, 32),
}
_SUMMARY = _Rules(overlaps, 512, instruction="Write the summary and nothing else.")
_LONGBENCH = {
    name: rules
    for names, rules in {
        "narrativeqa qasper dureader": _Rules(overlaps, 128, instruction=_BRIEFLY),
        "multifieldqa": _Rules(overlaps, 64, instruction=_BRIEFLY),
        "hotpotqa 2wikimqa musique": _Rules(overlaps, 32, instruction=_BRIEFLY),
        "gov_report qmsum multi_news vcsum": _SUMMARY,
        "passage_count": _Rules(is_correct, 32, instruction="Give only the number."),
        "passage_retrieval": _Rules(
            is_correct,
            32,
            instruction="Which paragraph does this sum up? Give only its label and number.",
        ),
        # With no instruction, the model continues the examples or the code, outside any chat.
        "trec lsht": _Rules(is_correct, 64, "line"),
        "triviaqa": _Rules(overlaps, 32, "line"),
        "samsum": _Rules(overlaps, 128, "line"),
        "lcc repobench-p": _Rules(next_line, 64),
    }.items()
    for name in names.split()
}
_LONGBENCH_V2 = _Rules(choice, 128, instruction="Give only the letter of the right choice.")


def read_task(name: str, source: Path | Rows, options: ReadOptions = ReadOptions()) -> Task:
    probes, rules, rows = [], {}, {}
    for probe, row in probes_with_rows(source, options, _with_longbench_prompt).items():
        rules[probe.id] = own = _longbench(row.named) or _ruler(row.named, probe) or _PLAIN
        rows[probe.id] = row.fields
        if own.instruction:
            probe = replace(probe, framing=Framing(after=f"{Framing.after}\n{own.instruction}"))
        probes.append(probe)
    if _SUMMARY in rules.values() or _LONGBENCH["samsum"] in rules.values():
        warn(f"{name}: a summary is seldom simply right. Go by ROUGE-L.")
    return Task(
        name,
        probes,
        lambda reply, probe: rules[probe.id].grade(reply, probe),
        max(own.max_new_tokens for own in rules.values()),
        # The most lenient of the rows' stop rules.
        max((own.stop for own in rules.values()), key=get_args(Stop).index),
        rows,
    )


def _ruler(row: Mapping[str, Any], probe: Probe) -> _Rules | None:
    # Copies on the Hub split the prompt into a context and a question.
    is_hub_copy = row.keys() >= {"task", "answer_prefix", "max_new_tokens"}
    if not (has_ruler_outputs(row) or is_hub_copy):
        return None
    instruction = regex.search("|".join(_RULER), probe.text[:2000])
    return _RULER[instruction[0] if instruction else "special magic"]


def _longbench(row: Mapping[str, Any]) -> _Rules | None:
    if row.keys() >= {"choice_a", "choice_b", "choice_c", "choice_d", "sub_domain"}:
        return _LONGBENCH_V2
    name = regex.sub("(_en|_zh)?(_e)?$", "", str(row.get("dataset")))
    return _LONGBENCH.get(name) if row.keys() >= {"context", "input", "all_classes"} else None


def _with_longbench_prompt(row: dict[str, Any]) -> dict[str, Any]:
    """Add the question or prompt to a LongBench row, which comes without a template."""
    rules = _longbench(row)
    if rules is None:
        return row
    if rules is _LONGBENCH_V2:
        choices = (f"({letter}) {row[f'choice_{letter.lower()}']}" for letter in "ABCD")
        return row | {"question": "\n".join([str(row.get("question")), *choices])}
    if rules.instruction:
        counts = rules is _LONGBENCH["passage_count"]
        default = "How many different paragraphs are there?" if counts else "What is a summary?"
        return {"question": plain(row["input"]) or default} | row
    gap = "" if rules.grade is next_line else "\n"
    prompt = f"{row['context']}{gap}{row['input'] or ''}"
    return row | {"prompt": prompt, "context": None, "distractors": row["all_classes"]}
