from dataclasses import replace

import numpy as np
import pytest

from locos._explanation import Explanation
from locos._heads import Head
from locos._report.explanation import explanation_html

from support.synthetic_runs import AWKWARD

CONTEXT = "🙂 Rain fell. Yuki sails."
# Two tokens share the emoji, and one has no width.
SPANS = [(0, 1), (0, 1), (1, 6), (6, 12), (12, 12), (13, 17), (17, 24)]
PHI = np.array(
    [
        [[0.1, 0.2, 0, 0, 0, 4, 0], [0, 0, -1, 0, 0, 2, 0]],
        [[0, 0, 0, 0.25, 0.25, 1, 0], [0, 0, 0, 0, 0, 0, 0]],
    ]
)
EXPLANATION = Explanation(
    context=CONTEXT,
    question="Who has been at sea?",
    answer="Yuki",
    answer_tokens=["Yu", "ki"],
    spans=SPANS,
    heads=[Head(9, 4), Head(3, 1)],
    phi=PHI,
    attention=np.full(PHI.shape, 0.1),
    source=(13, 24),
    source_by_attention=(0, 12),
)


def shown(page, side):
    titles = page.locator(f"#{side} span").evaluate_all("all => all.map(span => span.title)")
    return pytest.approx([float(title.replace("−", "-")) for title in titles], abs=1e-3)


def test_the_shading_follows_the_head_and_the_answer_token(show):
    page = show(explanation_html(EXPLANATION))
    assert page.text_content("#phi") == page.text_content("#attention") == CONTEXT
    assert page.text_content("#source") == "Yuki sails."
    assert page.locator("#phi .source").all_text_contents() == ["Yuki", "sails."]
    assert shown(page, "phi") == [0.3, -1, 0.5, 7, 0]
    assert shown(page, "attention") == [0.2, 0.1, 0.2, 0.1, 0.1]
    page.click("#tokens button:has-text('ki')")
    assert shown(page, "phi") == [0, -1, 0, 2, 0]
    styles = page.locator("#phi span").evaluate_all("all => all.map(s => s.style.background)")
    assert "--negative) 35" in styles[1] and "--positive) 70" in styles[3]
    page.select_option("#head", label="3-1 (rank 2)")
    assert shown(page, "phi") == [0] * 5


def test_a_long_text_scrolls_to_the_chosen_tokens_source(show):
    phi = np.zeros((2, 2, 800))
    phi[:, 0, 5], phi[:, 1, 750] = 2, 1
    spans = [(5 * i, 5 * i + 5) for i in range(800)]
    long = replace(EXPLANATION, context="word " * 800, spans=spans, phi=phi, attention=phi)
    page = show(explanation_html(long))
    for token, source in (("ki", 750), ("Yu", 5)):
        page.click(f"#tokens button:has-text('{token}')")
        for side in ("#phi", "#attention"):
            box, word = page.locator(side).bounding_box(), page.locator(f"{side} span").nth(source)
            assert 0 <= word.bounding_box()["y"] - box["y"] < box["height"]


def test_users_text_stays_text_on_a_phone(show):
    context = f"\n{AWKWARD}\r\n{'w' * 200}"
    texts = {"context": context, "question": AWKWARD, "answer": AWKWARD}
    awkward = replace(EXPLANATION, answer_tokens=[AWKWARD, "\n"], source=(1, 80), **texts)
    page = show(explanation_html(awkward), width=360)
    assert page.locator(".injected").count() == 0
    assert page.text_content("#phi") == context.replace("\r\n", "\n")
    assert page.locator("#tokens button").all_text_contents() == ["all", AWKWARD, '"\\n"']
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_an_empty_answer_still_has_a_page(show):
    empty = replace(EXPLANATION, answer="", answer_tokens=[], phi=PHI[:, :0], attention=PHI[:, :0])
    assert shown(show(explanation_html(empty)), "attention") == [0] * 5


def test_a_notebook_gets_a_working_sandboxed_frame(show):
    frame = replace(EXPLANATION, question=AWKWARD)._repr_html_()
    page = show(f'<!doctype html><meta charset="utf-8">{frame}')
    assert page.get_attribute("iframe", "sandbox") == "allow-scripts"
    inside = page.frame_locator("iframe")
    inside.locator("#phi span[title]").first.wait_for()
    assert inside.locator("dd").first.text_content() == AWKWARD
    assert shown(inside, "phi") == [0.3, -1, 0.5, 7, 0]


def test_the_table_and_the_repr():
    table = EXPLANATION.to_table()
    assert len(table) == 2 * len(SPANS)
    assert max(table, key=lambda row: row["phi"]) == {
        "step": 0,
        "answer_token": "Yu",
        "token": "Yuki",
        "start": 13,
        "end": 17,
        "phi": 5.0,
        "attention": 0.1,
    }
    assert repr(EXPLANATION) == "<Explanation: 'Yuki', most from 'Yuki sails.'>"
