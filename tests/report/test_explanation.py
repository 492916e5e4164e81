from dataclasses import replace

import numpy as np
import pytest

from locos._cite.explain import Explanation, explanation_html
from locos._heads import Head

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
    answer="Yuki does",
    answer_tokens=["Yuki", " does"],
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


def test_the_shading_follows_the_head_and_the_answer_word(show):
    page = show(explanation_html(EXPLANATION))
    assert page.text_content("#phi") == page.text_content("#attention") == CONTEXT
    assert page.text_content("#source") == "Yuki sails."
    assert page.locator("#phi .source").all_text_contents() == ["Yuki", "sails."]
    assert shown(page, "phi") == [0.3, -1, 0.5, 7, 0]
    assert shown(page, "attention") == [0.2, 0.1, 0.2, 0.1, 0.1]
    page.click("#tokens button:has-text('does')")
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
    for token, source in (("does", 750), ("Yuki", 5)):
        page.click(f"#tokens button:has-text('{token}')")
        for side in ("#phi", "#attention"):
            box, word = page.locator(side).bounding_box(), page.locator(f"{side} span").nth(source)
            assert 0 <= word.bounding_box()["y"] - box["y"] < box["height"]


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        (["Y", "uki", " O", "'", "Brien", "."], ["Yuki", "O'Brien", "."]),
        (["It", " is", " ", "3", ".", "5"], ["It", "is", "3.5"]),
        (["🙂", "", " कि", "त", "ाब"], ["🙂", "किताब"]),
        (["東京", "在", "日本"], ["東京", "在", "日本"]),
    ],
)
def test_the_choice_is_of_whole_words(show, tokens, words):
    ones = np.ones((2, len(tokens), len(SPANS)))
    found = replace(EXPLANATION, answer_tokens=tokens, phi=ones, attention=ones / 10)
    page = show(explanation_html(found))
    assert page.locator("#tokens button").all_text_contents() == ["all", *words]


def test_a_word_has_the_sum_of_its_tokens_and_the_choice_survives_a_reload(show):
    phi = np.concatenate([PHI, PHI[:, :1]], axis=1)
    three = replace(EXPLANATION, answer_tokens=["Y", "uki", "."], phi=phi, attention=phi)
    page = show(explanation_html(three))
    page.click("#tokens button >> nth=1")
    page.select_option("#head", label="9-4 (rank 1)")
    for _ in range(2):
        assert shown(page, "phi") == [0.3, -1, 0, 6, 0]
        assert shown(page, "attention") == [0.15, -0.5, 0, 3, 0]
        page.reload()


def test_a_tokens_value_shows_by_touch_and_by_keyboard(show):
    page = show(explanation_html(EXPLANATION), width=390)
    page.tap("#phi span:has-text('Rain')")
    assert "−1.00 for “Rain”" in page.inner_text("main")
    page.press("#phi", "ArrowRight")
    assert "0.500 for “fell.”" in page.inner_text("main")


def test_a_long_text_and_answer_give_a_small_page_that_keeps_each_words_source(show):
    n, steps = 8000, 200
    phi = np.random.default_rng(0).random((10, steps, n), dtype=np.float32) / 1000
    phi[:, np.arange(steps), 40 * np.arange(steps)] = 2
    long = replace(
        EXPLANATION,
        context="word " * n,
        spans=[(5 * i, 5 * i + 4) for i in range(n)],
        answer_tokens=[f" w{step}" for step in range(steps)],
        heads=[Head(0, head) for head in range(10)],
        phi=phi,
        attention=phi,
    )
    html = explanation_html(long)
    assert len(html) < 5 * 2**20
    page = show(html)
    page.evaluate("document.querySelectorAll('#tokens button')[151].click()")
    title = "place => document.getElementById('phi').children[place].title"
    assert page.evaluate(title, 40 * 150) == "20.0"
    weakest = int(phi[:, 150].sum(0).argmin())
    page.evaluate("place => document.getElementById('phi').children[place].click()", weakest)
    assert page.evaluate("document.getElementById('phi-value').textContent").startswith(
        "within ±0.00"
    )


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
        "answer_token": "Yuki",
        "token": "Yuki",
        "start": 13,
        "end": 17,
        "phi": 5.0,
        "attention": 0.1,
    }
    assert repr(EXPLANATION) == "<Explanation: 'Yuki does', most from 'Yuki sails.'>"
