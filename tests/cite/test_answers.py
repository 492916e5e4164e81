"""How an answer is cut into statements, what they claim, and which marks they have."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos._cite.answers import sentences_of, statements_of
from locos._cite.documents import Passage

PASSAGES = Passage("a", "kb-41", "Keys"), Passage("b"), Passage("c")


def texts(answer):
    return [answer[slice(*each.span)] for each in statements_of(answer, PASSAGES)]


@pytest.mark.parametrize(
    "statements",
    [
        ["It opened in 1931.[1]", "It is free.[2]"],
        ["A. [1]", "B. [2]"],
        ["It opened. [1][2]", "It is free. (Source: 3)", "It is red [1], [2]."],
        ["It opened on Jan. 5 in 1931.", "Li et al. (2011) agree.", "So Li et al. [1] say."],
        ["it is red.", "it costs 3.50 euros.", "take vitamin K.", "It helps."],
        ["**It is red.**", "*It is big.*", "(It is old.)", "It uses ASP.NET and `a. B`."],
        ["See [this. Page](https://a.org/x.Y) or https://b.org/A.B.", "It is free."],
        ["یہ سرخ ہے۔", "وہ بڑا ہے۔"],
        ["यह लाल है।", "वह बड़ा है।"],
        ["它是红的。[1]", "它很大。【2】"],
        ['It is 5" tall.', 'It is 6" wide.', "In the '90s it sold.", "The boys' are red."],
        ["😀 It is\nwrapped by hand.", "It is free."],
    ],
)
def test_statements_are_whole_sentences_with_their_marks(statements):
    assert texts(" ".join(statements)) == statements


def test_passages_are_cut_in_any_script_and_case():
    text = "it opened on Jan. 5. it is free.\n\nیہ سرخ ہے۔ وہ بڑا ہے۔"
    assert len(sentences_of(text)) == 4


def test_a_long_quotation_is_cut_too():
    text = "He said: “" + "It is red. " * 99 + "It is big.” Then he left."
    found = [text[start:end] for start, end in sentences_of(text)]
    assert found[1:] == ["It is red."] * 98 + ["It is big.”", "Then he left."]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_markup_is_in_no_statement(line_end):
    answer = """# Shipping

Costs include:
1. Postage
2. Tax. It is 5%.
   - It may rise.

> It is fast.
> It is safe.

---

| Type | Cost |
|---|--:|
| Express | 12 euros [2] |

```python
ship(1)  # Now. Really.
```

## Sources

- Shipping policy

[^1]: The refund policy.
""".replace("\n", line_end)
    found = statements_of(answer, PASSAGES)
    assert [(answer[slice(*each.span)], each.kind) for each in found] == [
        ("Shipping", "no-claim"),
        ("Costs include:", "no-claim"),
        *((text, "claim") for text in ["Postage", "Tax.", "It is 5%.", "It may rise."]),
        *((text, "claim") for text in ["It is fast.", "It is safe.", "Express | 12 euros [2]"]),
        ("ship(1)  # Now. Really.", "unchecked"),
        *((text, "no-claim") for text in ["Sources", "Shipping policy"]),
        ("[^1]: The refund policy.", "no-claim"),
    ]
    assert (found[2].claim, found[8].claim) == ("Costs include: Postage", "Express Cost: 12 euros")


@pytest.mark.parametrize(
    ("answer", "statements"),
    [
        ("<think>Hm. Is it?\n\n```</think>It is red.", ["It is red."]),
        ("Hm. It may be.</think>\n\nIt is red.", ["It is red."]),
        ("[THINK]Hm.[/THINK]It is red.<think>Hm. But", ["It is red."]),
        ("<think>Hm.", []),
        (
            "Write `<think>` first. End with `</think>`.",
            ["Write `<think>` first.", "End with `</think>`."],
        ),
    ],
)
def test_thinking_is_in_no_statement(answer, statements):
    assert texts(answer) == statements


@pytest.mark.parametrize(
    ("mark", "passages"),
    [
        *((mark, [1]) for mark in ["[2]", "[^2]", "[Source 2]", "[doc2]", "[[2]](https://a.org)"]),
        *((mark, [1]) for mark in ["(Passage 2)", "(as stated in passage 2)", "【2:0†source】"]),
        *((mark, [0, 1]) for mark in ["[1, 2]", "[1-2]", "[1][2]", "(passages 1 and 2)"]),
        *((mark, [0]) for mark in ["[kb-41]", "[Source: keys]"]),
        ("[7]", [None]),
    ],
)
def test_a_mark_names_passages_and_is_no_part_of_the_claim(mark, passages):
    for answer in (f"It is very red {mark}.", f"It is very red.{mark}"):
        (statement,) = statements_of(answer, PASSAGES)
        assert statement.claim == "It is very red."
        assert [n for each in statement.marks for n in each.passages] == passages


@pytest.mark.parametrize(
    "answer",
    ["[2]", "Use `a[1]`.", "Use a[0].", "It is in [10, 20].", "See [Keys](https://a.org)."],
)
def test_values_and_links_are_not_marks(answer):
    (statement,) = statements_of(answer, PASSAGES)
    assert not statement.marks


@pytest.mark.parametrize(
    "answer",
    [
        "I could not find that.",
        "I'm sorry, but I don’t know.",
        "Unfortunately, the provided passages do not mention refunds.",
        "Unable to answer based on given passages.",
        "Here is how:",
        "Sure!",
        "If you need more, please let me know.",
        "Which order do you mean?",
        "Source: Passage 2",
    ],
)
def test_refusals_courtesies_and_lead_ins_claim_nothing(answer):
    assert [each.kind for each in statements_of(answer)] == ["no-claim"]


@pytest.mark.parametrize(
    "answer",
    [
        "Yes, it takes 90 days.",
        "I'm sorry, but it takes 90 days.",
        "According to the passages, it takes 90 days.",
        "Passage 2 also states that it takes 90 days.",
        "Here is the rule: it takes 90 days.",
        "**it takes** *90* days.",
        "I could not find that, but it takes 90 days.",
        "it takes 90 days, let me know if that suits you.",
        "# it takes 90 days",
        "As follows, since it takes 90 days:",
    ],
)
def test_a_claim_cannot_hide_in_one_of_those(answer):
    (statement,) = statements_of(answer)
    assert statement.kind == "claim"
    assert "it takes 90 days" in statement.claim
    assert "passage" not in statement.claim.lower()


PLANS = Passage("It includes phone support. These steps answer it.", None, "Pro plan"), *PASSAGES


@pytest.mark.parametrize(
    "answer",
    [
        "Feel free to return opened software.",
        "Let me know if you want the 20% discount that all members get.",
        "I am unable to refund opened software.",
        "I don't know, shipping is free.",
        "Shipping is free, would you like to order?",
        "Since shipping is free, here is how:",
        "Shipping is free:",
        "**Opened software is refundable**\n\nSure!",
        "### Free lifetime returns",
        "### Free returns",
        "The documents don't mention phone support.",
        "Yes, you can!",
        "No, it doesn't.",
    ],
)
def test_what_may_assert_something_is_unchecked(answer):
    assert statements_of(answer, PLANS)[0].kind == "unchecked"


@pytest.mark.parametrize(
    "opening",
    ["Thanks for asking,", "I hope this helps, and remember that", "Happy to confirm that"],
)
def test_what_follows_a_courtesy_is_checked(opening):
    (statement,) = statements_of(f"{opening} shipping is free.")
    assert (statement.claim, statement.kind) == ("shipping is free.", "claim")


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("# Basic plan\n- Costs $20", "Basic plan: Costs $20"),
        ("# Basic plan\n## Details\nCosts $20", "Basic plan: Costs $20"),
        ("# Pro plan\n# Basic plan\nCosts $20", "Basic plan: Costs $20"),
        ("**Basic plan**\n- Costs $20", "Basic plan: Costs $20"),
        ("- Pro plan\n- Basic plan\n  - Costs $20", "Basic plan: Costs $20"),
        ("# Basic plan\n|Item|Cost|\n|-|-|\n|Seat|$20|", "Basic plan: Seat Cost: $20"),
        ("The Pro plan is new. It costs $20.", "Pro plan: It costs $20."),
        ("**Basic plan**\n- Small\n\nBoth cost $20.", "Both cost $20."),
        *((f"# {label}\n- Costs $20", "Costs $20") for label in ["Steps", "Answer", "Overview"]),
        ("~~It is free.~~ It costs ~~$5 [1]~~ $20.", "It costs $20."),
    ],
)
def test_a_claim_has_its_subject_and_no_struck_text(answer, claim):
    found = statements_of(answer, PLANS)
    assert found[-1].claim == claim
    assert not any("free" in each.claim or each.marks for each in found)


PIECES = ["Aa", "b", ". ", " ", "\n", "\r", "\t", "[1]", "**", "`", "```", "- ", "> ", "# ", "|"]
PIECES += ["\n|-|\n", "。", ":", "\\", "\0", "\xa0", "<think>", "</think>", "(", ")", "😀", "~~"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_statements_are_in_order_and_hold_their_marks(answer):
    done = 0
    for (start, end), _, _, marks in statements_of(answer, PASSAGES):
        assert done <= start < end <= len(answer)
        assert all(start <= mark.span[0] < mark.span[1] <= end for mark in marks)
        done = end
