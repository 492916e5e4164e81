"""Verdicts, citations and marks: with the default checker, and with tiny ones of other kinds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from markdown_it import MarkdownIt
from transformers import BertConfig, BertForSequenceClassification

import locos
from locos._cite.answers import statements_of
from locos._cite.checker import load_checker
from locos._cite.records import Query
from locos._cite.support import check_support
from locos._options import CiteSettings

from support.tiny import shared_model, tiny_tokenizer

CPU = torch.device("cpu")
PASSAGES = [
    {"id": "kb-1", "text": "Refunds are issued within 14 days. Opened items cannot be refunded."},
    "Standard shipping costs 5 euros. Express shipping costs 12 euros. Revenue grew 3.5%.",
    {"title": "Kessel Bridge", "text": "It is made of steel."},
    "Refunds are issued within 14 days of the return.",
]


def checked(*answers, question="What is the policy?", passages=PASSAGES, sources=()):
    """With the default checker, which is downloaded, and without a language model."""
    queries = [Query.of(passages, question, answer) for answer in answers]
    used = [[sources for _ in statements_of(answer)] for answer in answers]
    return check_support(load_checker(CiteSettings().checker, CPU), queries, used)


def verdicts(*answers, **asked):
    return [each["verdict"] for row in checked(*answers, **asked) for each in row["statements"]]


def test_cite_gives_verdicts_citations_and_marks():
    answer = "Opened items cannot be refunded. You also get a free pizza."
    found = locos.cite(shared_model(), tiny_tokenizer(), PASSAGES, "What is the policy?", answer)
    true, invented = found["statements"]
    assert found["marked"] == "Opened items cannot be refunded [1]. You also get a free pizza."
    assert (true["verdict"], true["supported"]) == ("supported", True)
    assert true["citations"] == [
        {"passage": 0, "id": "kb-1", "title": None, "start": 35, "end": 67, "text": true["text"]}
    ]
    assert (invented["verdict"], invented["supported"]) == ("unsupported", False)
    assert invented["sources"] and not invented["citations"]


def test_a_false_claim_in_the_passages_own_words_is_contradicted():
    false = "Opened items can be refunded.", "Express shipping costs 5 euros.", "Revenue grew 5.3%."
    for row, reason in zip(checked(*false), ["cannot", "12 euros", "3.5%"], strict=True):
        (statement,) = row["statements"]
        assert (statement["verdict"], statement["citations"]) == ("contradicted", [])
        assert row["marked"] == statement["text"]
        assert any(reason in each["text"] for each in statement["contradictions"])


def test_the_question_is_no_evidence():
    answers = "Yes, refunds take 90 days.", "Yes.", "You get a free pizza."
    found = verdicts(*answers, question="Do refunds take 90 days, and do you get a free pizza?")
    assert found == ["contradicted", "unchecked", "unsupported"]


def test_a_yes_is_not_supported_by_a_sentence_about_something_else():
    asked = {"passages": ["You can return unopened items. Opened software cannot be returned."]}
    answers = "Yes, you can return it.", "No, opened software cannot be returned."
    found = verdicts(*answers, question="Can I return opened software?", **asked)
    assert found == ["unchecked", "supported"]


def test_an_item_is_judged_with_its_heading():
    plans = [{"title": "Basic", "text": "It costs $8."}, {"title": "Pro", "text": "It costs $20."}]
    found = verdicts("# Basic\n- Costs $20\n# Pro\n- Costs $20", passages=plans)
    assert found == ["no-claim", "contradicted", "no-claim", "supported"]


def test_a_short_answer_is_judged_with_its_question():
    found = verdicts("12 euros", "5 euros.", question="How much is express shipping?")
    assert found == ["supported", "contradicted"]


def test_there_are_no_false_alarms():
    wanted = {
        "Revenue grew 3.50%.": "supported",
        "Kessel Bridge is made of steel.": "supported",
        "Opened items cannot be refunded [Source 1].": "supported",
        "Opened items cannot be refunded.[^1]": "supported",
        "I could not find that.": "no-claim",
        "Here is how:": "no-claim",
        "Geöffnete Artikel können nicht erstattet werden.": "unchecked",
        "标准运费是5欧元。": "unchecked",
        "```\nrefund(14)\n```": "unchecked",
    }
    assert dict(zip(wanted, verdicts(*wanted), strict=True)) == wanted
    german = ["Die Rückerstattung erfolgt innerhalb von 14 Tagen."]
    assert verdicts("Refunds take 14 days.", passages=german) == ["unchecked"]


def test_without_passages_every_claim_is_unsupported():
    assert verdicts("Sure! It takes 14 days.", passages=[]) == ["no-claim", "unsupported"]


def test_a_source_supports_a_claim_that_shares_no_word_with_it():
    asked = {"passages": ["It rained all week.", "The physician purchased an automobile."]}
    source, answer = {"passage": 1, "start": 0, "end": 38}, "A doctor bought a car."
    assert checked(answer, **asked)[0]["marked"] == answer
    assert checked(answer, **asked, sources=[source])[0]["marked"] == "A doctor bought a car [2]."


def test_citations_are_the_fewest_sentences_that_support_it():
    (row,) = checked("Opened items cannot be refunded, and express shipping costs 12 euros.")
    assert [each["text"] for each in row["statements"][0]["citations"]] == [
        "Opened items cannot be refunded.",
        "Express shipping costs 12 euros.",
    ]
    assert row["marked"].endswith(" 12 euros [1] [2].")


def test_each_of_the_answers_own_marks_is_judged_and_replaced():
    answer = "Refunds are issued within 14 days.[1][2][4][9] Pizza is free [2]. Yes [3]."
    (row,) = checked(answer)
    marks = [mark for each in row["statements"] for mark in each["marks"]]
    assert [(mark["passage"], mark["right"]) for mark in marks] == [
        *[(0, True), (1, False), (3, True), (None, False)],
        *[(1, False), (2, None)],
    ]
    assert all(answer[mark["start"] : mark["end"]] == mark["text"] for mark in marks)
    assert row["marked"] == "Refunds are issued within 14 days [1]. Pizza is free. Yes [3]."


@pytest.mark.parametrize(
    "answer",
    [
        "According to [2], pizza is free.",
        "Pizza is free, see [2][3].",
        "The [Kessel Bridge] page says that pizza is free [kb-1].",
        "Pizza is free [2](https://a.org).",
        "Pizza is free [^2].",
        "Pizza is free (unlike passage 2).",
        "Pizza is in items[1][2].",
        "Pizza scores within [1, 2].",
    ],
)
def test_marked_removes_no_word_link_or_index(answer):
    (row,) = checked(answer, passages=[*PASSAGES, "It lies in the range [1, 2]."])
    assert row["statements"][0]["supported"] is False
    assert row["marked"] == answer


def test_a_passages_own_brackets_are_no_marks():
    text = "The first argument is sys.argv[1]."
    (row,) = checked(text, passages=["It rained.", text])
    assert row["marked"] == "The first argument is sys.argv[1] [2]."
    assert not row["statements"][0]["marks"]


@pytest.mark.parametrize(
    "ending", ["Sources:\n1. Shipping", "[1] Shipping", "[1]: https://a.org", "[^1]: Shipping"]
)
def test_the_answers_own_list_of_sources_is_not_contradicted(ending):
    (row,) = checked(answer := f"Express shipping costs 12 euros [1].\n\n{ending}")
    first = row["statements"][0]
    assert row["marked"] == answer
    assert [each["passage"] for each in first["citations"]] == [1]
    assert [(mark["passage"], mark["right"]) for mark in first["marks"]] == [(None, None)]


def test_marks_leave_the_markdown_as_it_was():
    answer = (
        "<think>Hm.</think>\n\n# Rules\n\n- **Opened items cannot be refunded.**\n"
        "- [Revenue grew 3.5%](https://a.org)\n\n| Shipping | Cost |\n|---|---|\n"
        "| Express | 12 euros |\n\n```\nRevenue grew 3.5%.\n```\n"
    )
    render = MarkdownIt().enable("table").render
    page = render(checked(answer)[0]["marked"])
    assert all(part in page for part in ["</strong> [1]</li>", "</a> [2]</li>", "euros [2]</td>"])
    assert page.replace(" [1]", "").replace(" [2]", "") == render(answer)


def test_without_a_checker_everything_is_unchecked():
    answer = "Sure! Revenue grew 5.3% [2]."
    found = locos.cite(shared_model(), tiny_tokenizer(), PASSAGES, "So?", answer, checker=None)
    assert found["marked"] == answer
    for each in found["statements"]:
        assert (each["verdict"], each["support"], each["supported"]) == ("unchecked", None, None)


def test_the_end_of_a_sentence_longer_than_the_checkers_window_is_read():
    checker = load_checker(CiteSettings().checker, CPU)
    premise = "It rained and " * 40 + "express shipping costs 12 euros."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checker, "limit", 48)
        assert checker.judge([(premise, "Express shipping costs 12 euros.")])[0].entailment > 0.9
        assert verdicts("Refunds are issued " + "very " * 30 + "soon.") == ["unchecked"]


@pytest.fixture
def save_checker(tmp_path):
    def save(labels, **changes):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tokenizer = tiny_tokenizer()
        config = BertConfig(
            vocab_size=len(tokenizer),
            **sizes,
            id2label=dict(enumerate(labels)),
            initializer_range=0.5,
        )
        model = BertForSequenceClassification(config).eval()
        model.load_state_dict(changes, strict=False)
        model.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return model, tokenizer

    return save


@pytest.mark.parametrize(
    ("labels", "entailed", "contradicted"),
    [
        (["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], 2, 0),
        (["not_entailment", "entailment"], 1, None),
        (["consistent"], 0, None),
    ],
)
def test_batches_and_threads_equal_plain_calls(
    labels, entailed, contradicted, save_checker, tmp_path
):
    model, tokenizer = save_checker(labels)
    pairs = [("It rained. " * size, "It is wet.") for size in (1, 40, 3, 30, 20, 35, 38)]

    def judge(_):
        checker = load_checker(str(tmp_path), CPU)
        return checker, checker.judge(pairs)

    with ThreadPoolExecutor(3) as pool:
        checkers, results = zip(*pool.map(judge, range(3)), strict=True)
    assert len(set(checkers)) == 1 and results[0] == results[1] == results[2]
    for pair, found in zip(pairs, results[0], strict=True):
        logits = model(**tokenizer(*pair, return_tensors="pt")).logits[0]
        plain = (logits.softmax(0) if len(labels) > 1 else logits.sigmoid()).tolist()
        against = None if contradicted is None else plain[contradicted]
        assert found == pytest.approx((plain[entailed], against), abs=1e-4)


def test_labels_without_names_are_told_apart(monkeypatch):
    checker = load_checker(CiteSettings().checker, CPU)
    named = checker.model.config.label2id
    monkeypatch.setattr(checker.model.config, "id2label", {n: f"LABEL_{n}" for n in range(3)})
    assert checker.find_labels() == (named["entailment"], named["contradiction"])


def test_the_model_card_says_which_languages_are_judged(save_checker, tmp_path):
    save_checker(["entailment", "neutral"])
    (tmp_path / "README.md").write_text("---\nlanguage: de\n---\n")
    checker = load_checker(str(tmp_path), CPU)
    assert checker.knows_language("Geöffnete Artikel können nicht erstattet werden.")
    assert not checker.knows_language("Opened items cannot be refunded by the shop.")


def test_a_checker_that_cannot_serve_says_how_to_go_on(save_checker, tiny_folder, tmp_path):
    save_checker(["sad", "glad"], **{"classifier.weight": torch.zeros(2, 16)})
    causes = {"no model folder": tmp_path / "absent", "lacks 1 weights": tiny_folder}
    for cause, folder in (causes | {"not an entailment model": tmp_path}).items():
        with pytest.raises(locos.InputError, match=f"{cause}.*without checking.*none"):
            locos.cite(shared_model(), tiny_tokenizer(), "A.", "B?", "C.", checker=str(folder))
