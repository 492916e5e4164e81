from locos._cite.records import Citations, citations_html

from support.synthetic_runs import AWKWARD

PASSAGES = ["🙂 Rain fell. Yuki sails.", f"{'Filler here. ' * 600}Noor left."]


def statement(text, support, *sources, passages=PASSAGES):
    places = [(n, passages[n].index(own), own, score) for n, own, score in sources]
    found = [
        {"passage": n, "start": start, "end": start + len(own), "text": own, "score": score}
        for n, start, own, score in places
    ]
    return {"text": text, "support": support, "supported": support > 0.5, "sources": found}


CITED = {
    "answer": "🙂 Yuki does.\nNoor flew.",
    "passage_scores": [2.5, 0.25],
    "statements": [
        statement(
            "🙂 Yuki does.",
            0.93,
            (0, "Yuki sails.", 2),
            (0, "🙂 Rain fell.", 0.5),
            (1, "Noor left.", -1),
        ),
        statement("Noor flew.", 0.1, (1, "Noor left.", 0.25)),
    ],
}
ROW = {"id": "7", "question": "Who sails?", "passages": PASSAGES, **CITED}


def test_choosing_a_statement_shows_its_sources(show):
    empty = ROW | {"id": "8", "answer": "", "statements": []}
    html = citations_html([ROW, empty])
    assert html.count("Filler here.") == 600
    page = show(html)
    assert page.text_content("#answer") == CITED["answer"]
    assert page.locator("#passages .text").all_text_contents() == PASSAGES
    assert page.locator("mark").all_text_contents() == ["🙂 Rain fell.", "Yuki sails."]
    assert page.text_content("#verdict") == "Supported (support 0.93)"
    page.press(".statement.unsupported", "Enter")
    assert page.text_content("#verdict") == "Not supported (support 0.10)"
    assert page.locator("[aria-pressed=true]").all_text_contents() == ["Noor flew."]
    box, mark = page.locator("#passages").bounding_box(), page.locator("mark").bounding_box()
    assert 0 <= mark["y"] - box["y"] < box["height"]
    assert page.locator("option").first.text_content() == "7: Who sails? (1 unsupported)"
    page.select_option("#row", index=1)
    assert page.locator("mark").count() == 0
    assert "empty answer" in page.text_content("#verdict")


def test_users_text_stays_text_in_a_notebook_on_a_phone(show):
    passages = [f"{AWKWARD}\r\n{'w' * 200}"]
    said = statement(AWKWARD, 0.9, (0, AWKWARD, 1), passages=passages)
    cited = {"answer": AWKWARD, "passage_scores": [1], "statements": [said]}
    frame = Citations(cited, passages, AWKWARD)._repr_html_()
    page = show(f'<!doctype html><meta charset="utf-8">{frame}', width=360)
    assert page.get_attribute("iframe", "sandbox") == "allow-scripts"
    inside = page.frame_locator("iframe")
    for part in ("mark", "#question", "#answer", "#sources .text"):
        assert inside.locator(part).text_content() == AWKWARD
    assert inside.locator("#passages .text").text_content() == passages[0]
    assert inside.locator(".injected").count() == 0
    assert inside.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")
