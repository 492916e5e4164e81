import pytest

from locos._cite.records import VERDICTS, Citations, Query, citations_html
from locos._errors import InputError

from support.synthetic_runs import AWKWARD

LONG = f"{'Filler here. ' * 600}Noor left."
PASSAGES = [{"text": "🙂 Rain fell. Yuki sails.", "id": "kb-41", "title": "Boats"}, LONG]
QUERY = Query.of(PASSAGES, "Who sails?")


def line(*said, query=QUERY):
    """A line of the output, from each statement's text, verdict and quotations."""
    answer, statements = "", []
    for text, verdict, *quoted in said:
        start, answer = len(answer), f"{answer}{text}\n"
        quotes = [
            {"passage": n, "start": (at := own.index(quote)), "end": at + len(quote), "text": quote}
            for quote in quoted
            for n, own in enumerate(query.texts)
            if quote in own
        ]
        support = {"supported": 0.93, "contradicted": 0.0, "unsupported": 0.1}.get(verdict)
        marks = [
            {"text": mark, "start": start + at, "end": start + at + 3, "passage": n}
            | {"right": any(quote["passage"] == n for quote in quotes)}
            for n, mark in enumerate(("[1]", "[2]"))
            if (at := text.find(mark)) >= 0
        ]
        statements.append(
            {"text": text, "start": start, "end": start + len(text), "verdict": verdict}
            | {"support": support, "supported": None if support is None else support > 0.5}
            | {"citations": quotes * (verdict == "supported"), "marks": marks}
            | {"contradictions": quotes * (verdict == "contradicted")}
            | {"sources": [{"passage": 0, "start": 0, "end": 12, "text": "🙂 Rain fell."}]}
        )
    return {"id": "7", "answer": answer, "generated": False, "statements": statements}


EVERY = line(
    ("🙂 Yuki does [1] [2].", "supported", "Yuki sails."),
    ("Noor stayed.", "contradicted", "Noor left."),
    ("There is pizza.", "unsupported"),
    ("I hope this helps.", "no-claim"),
    ("Es regnete.", "unchecked"),
)
BAD = InputError("no `question`"), {"id": "8", "error": "row 2: no `question`"}


def in_view(page, selector):
    """Whether the element's middle is on the screen, with nothing over it."""
    return page.locator(selector).evaluate(
        """node => {
            const box = node.getClientRects()[0];
            const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            return node.contains(top);
        }"""
    )


def test_only_citations_are_shown_as_evidence(show):
    html = citations_html([(QUERY, EVERY)] * 2)
    assert html.count("Filler here.") == 600
    page = show(html)
    assert page.text_content("#answer") == EVERY["answer"]
    assert page.locator("#passages .text").all_text_contents() == [*QUERY.texts]
    assert page.locator("#passages h3").all_text_contents() == ["[1] Boats · kb-41", "[2]"]
    assert page.locator("mark").all_text_contents() == ["Yuki sails."]
    assert page.text_content("#citations") == "[1] Boats · kb-41Yuki sails."
    assert page.text_content("#verdict") == "Supported (support 0.93)"
    assert page.locator("#answer s").all_text_contents() == ["[2]"]
    assert [t[-6:] for t in page.locator("#marks li").all_text_contents()] == ["right.", "wrong."]
    assert not page.is_visible("#generated")
    page.press(".statement.unsupported", "Enter")
    assert page.text_content("#verdict") == "Unsupported (support 0.10)"
    assert page.locator("[aria-pressed=true]").all_text_contents() == ["There is pizza."]
    assert page.locator("mark, #citations li").count() == 0
    signs = "nodes => nodes.map(node => getComputedStyle(node, '::after').content[1])"
    assert len(set(page.locator(".statement").evaluate_all(signs))) == len(VERDICTS)


def test_next_visits_every_problem_and_bad_row(show):
    written = line() | {"id": "9", "generated": True}
    page = show(citations_html([(QUERY, EVERY), BAD, (Query((), "Who?"), written)]), width=390)
    assert page.text_content("#total") == (
        "5 statements: 1 supported, 1 contradicted, 1 unsupported, 1 no-claim, 1 unchecked; "
        "1 wrong mark; 1 generated answer; 1 bad row"
    )
    assert page.locator("option").all_text_contents() == [
        "3 problems · 7 · Who sails?",
        "Not cited · 8",
        "No problems · 9 · Who?",
    ]
    for wanted in ("Contradicted", "Unsupported", "row 2: no `question`", "Supported"):
        page.tap("#next")
        assert page.text_content("#verdict").startswith(wanted)
    page.select_option("#row", index=2)
    assert page.is_visible("#generated")
    assert page.text_content("#verdict") == "The answer has no statements."
    assert page.text_content("#passages") == "No passages"


@pytest.mark.parametrize("width", [390, 1280])
def test_what_is_chosen_comes_into_view_under_a_long_answer(width, show):
    filler = [("Yuki sails.", "supported", "Yuki sails.")] * 60
    long = line(*filler, ("Noor stayed.", "contradicted", "Noor left."), *filler)
    page = show(citations_html([(QUERY, long), BAD]), width=width)
    page.tap("#next")
    for part in (".statement.contradicted", "#verdict", "#citations button", "#next"):
        assert in_view(page, part), part
    page.locator("#passages").evaluate("box => box.scrollTop = 0")
    page.tap("#citations button")
    assert in_view(page, "mark")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_users_text_stays_text_in_a_notebook_on_a_phone(show):
    passage = {"text": f"{AWKWARD}\r\n{'w' * 200}", "title": AWKWARD, "id": "i" * 200}
    query = Query.of([passage], AWKWARD)
    frame = Citations(line((AWKWARD, "supported", AWKWARD), query=query), query)._repr_html_()
    page = show(f'<!doctype html><meta charset="utf-8">{frame}', width=360)
    assert page.get_attribute("iframe", "sandbox") == "allow-scripts"
    inside = page.frame_locator("iframe")
    for part in ("mark", "#question", ".statement", "#citations .text", "h3 bdi:first-child"):
        assert inside.locator(part).text_content().strip() == AWKWARD.strip()
    assert inside.locator("#passages .text").text_content() == passage["text"]
    assert inside.locator(".injected").count() == 0
    assert inside.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")
