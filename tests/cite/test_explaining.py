import json

import numpy as np
import pytest
import torch

import locos

from support import commands
from support.planted import DECOY, PLANTED, planted_model, planted_tokenizer
from support.tiny import tiny_model, tiny_tokenizer

CONTEXT = "  Rain fell on the roads. Yuki moved to Reno. 東京 is far away.\n"


def test_phi_and_attention_equal_a_plain_computation():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    found = locos.explain(model, tokenizer, CONTEXT, "Where?", ["2-3"], max_new_tokens=1)

    message = {"role": "user", "content": f"{CONTEXT.strip()}\n\nQuestion: Where?"}
    prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    model.set_attn_implementation("eager")
    with torch.no_grad():
        result = model(torch.tensor([prompt]), output_attentions=True, output_hidden_states=True)
        layer, token = model.model.layers[2], result.logits[0, -1].argmax()
        values = layer.self_attn.v_proj(layer.input_layernorm(result.hidden_states[2][0]))[:, 16:]
        written = values @ layer.self_attn.o_proj.weight[:, 48:].T @ model.lm_head.weight[token]
    alpha = result.attentions[2][0, 3, -1]
    first = len(tokenizer.encode("<|im_start|>user\n"))
    context = slice(first, first + len(tokenizer.encode(CONTEXT.strip())))
    assert found.answer == tokenizer.decode(token).strip()
    np.testing.assert_allclose(found.attention[0, 0], alpha[context], atol=1e-5)
    np.testing.assert_allclose(found.phi[0, 0], (alpha * written)[context], atol=1e-5)
    assert "".join(CONTEXT[a:b] for a, b in dict.fromkeys(found.spans)) == CONTEXT.strip()


@pytest.mark.parametrize("place", range(3))
def test_the_source_is_the_sentence_that_the_planted_head_read(place):
    tokenizer = planted_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} ask"
    sentences = ["rain falls today", "quiet roads today"]
    sentences.insert(place, "rain on pyramid roads")
    found = locos.explain(planted_model(), tokenizer, "\n\n".join(sentences), "today")
    assert (found.answer, found.source_sentence) == ("egypt", "rain on pyramid roads")
    assert found.heads[0] == PLANTED
    assert not found.phi[found.heads.index(DECOY)].any()


def test_a_given_answer_is_explained_as_if_the_model_had_written_it():
    tokenizer = planted_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} ask"
    model, one, other = planted_model(), "rain on pyramid roads", "quiet tower today"

    def explained(context, answer=None):
        return locos.explain(model, tokenizer, context, "today", [PLANTED], answer=answer)

    np.testing.assert_allclose(explained(one, " egypt\n").phi, explained(one).phi, atol=1e-6)
    assert explained(f"{one}\n\n{other}", "egypt").source_sentence == one
    assert explained(f"{one}\n\n{other}", "france").source_sentence == other


def test_the_command_takes_a_run_or_a_model(tiny_folder, tmp_path):
    run, context = tmp_path / "run", tmp_path / "context.txt"
    context.write_text(CONTEXT, encoding="utf-16")
    assert commands.locos("detect", tiny_folder, "-o", run, "--forced", "--trials", 4).status == 0
    asked = ["--context", context, "--question", "Where?", "--max-new-tokens", 3, "--k", 2]
    results = [
        json.loads(commands.locos("explain", target, *asked, "-o", page, "--json").stdout)
        for target, page in ((run, tmp_path / "a.html"), (tiny_folder, tmp_path / "b.html"))
    ]
    assert results[0]["heads"] == list(map(str, locos.load_scores(run).top(2)))
    assert results[0]["answer"] == results[1]["answer"]
    assert all(result["source"] in CONTEXT for result in results)
    assert "Where?" in (tmp_path / "b.html").read_text()
    given = ["-o", tmp_path / "c.html", "--answer", "To Reno.", "--json"]
    assert commands.succeeds("explain", run, *asked, *given).json()["answer"] == "To Reno."


def test_a_context_that_does_not_fit_is_refused():
    with pytest.raises(locos.InputError, match="longer than the model's context"):
        locos.explain(tiny_model(), tiny_tokenizer(), CONTEXT * 200, "Where?")
