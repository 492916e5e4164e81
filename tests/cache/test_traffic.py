"""--prompts gives the model all that the application would send."""

import copy
import json

import pandas as pd
import pytest

from locos import InputError
from locos._cache.prompts import _own_prompts
from locos._options import CompressSettings
from locos._text.encoding import Encoder

from support.commands import write_lines
from support.tiny import tiny_tokenizer

TEXT = "The road went on past the mill and the old bridge, and nobody spoke." * 3
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]


@pytest.fixture(scope="module")
def encoder():
    tokenizer = copy.copy(tiny_tokenizer())
    tokenizer.chat_template = (
        "{% if tools %}{{ tools | tojson }}{% endif %}" + tokenizer.chat_template
    )
    return Encoder(tokenizer)


def read(source, encoder):
    (trial,), () = _own_prompts(source, encoder, CompressSettings(sink=0, recent=0))
    return trial


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER | {"content": [{"type": "text", "text": TEXT}]}]},
        {"messages": [USER, {"role": "assistant", "content": "No."}], "system": "Be brief."},
        {"prompt": TEXT, "system": "Be brief."},
        {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": [SYSTEM, USER]}},
        {"custom_id": "1", "body": {"input": TEXT, "instructions": "Be brief."}},
        {"params": {"messages": [USER], "system": [{"type": "text", "text": "Be brief."}]}},
    ],
)
def test_every_form_of_a_request_gives_the_same_prompt(row, encoder, tmp_path):
    plain = read(write_lines(tmp_path / "traffic.jsonl", [row]), encoder)
    assert plain.prompt == encoder.conversation([SYSTEM, USER])
    wrapper = next((key for key in ("body", "params") if key in row), None)
    row = row | ({wrapper: row[wrapper] | {"tools": TOOLS}} if wrapper else {"tools": TOOLS})
    assert read([row], encoder).prompt == json.dumps(TOOLS) + plain.prompt


def test_a_typed_control_token_stays_text(encoder):
    end = encoder.tokenizer.eos_token
    trials = (
        read([{"messages": [USER | {"content": TEXT + more}]}], encoder) for more in ("", end)
    )
    plain, typed = (trial.tokens.count(encoder.tokenizer.eos_token_id) for trial in trials)
    assert plain == typed


def test_what_the_model_would_not_get_is_refused():
    image = {"type": "image_url", "image_url": {"url": "cat.png"}}
    for row, cause in (
        ({"messages": [USER], "tools": TOOLS}, "ignores `tools`"),
        ({"messages": [USER | {"content": [image]}]}, "not text"),
        ({"messages": [USER | {"content": ""}]}, "no text"),
    ):
        with pytest.raises(InputError, match=cause):
            read([row], Encoder(tiny_tokenizer()))


def test_a_row_without_text_is_asked_for_a_prompt(encoder, tmp_path):
    (file := tmp_path / "traffic.csv").write_text(f"ID;User Prompt\n0;{TEXT}\n1;\n")
    for field in ((), "prompt=User Prompt"):
        with pytest.raises(InputError, match=r"no prompt, or it is blank.*Add `prompt`"):
            _own_prompts(file, encoder, CompressSettings(field=field))
    with pytest.raises(InputError, match="no context"):
        read([{"context": "", "question": "Who?"}], encoder)


def test_tables_with_one_column(encoder, tmp_path):
    with pd.ExcelWriter(book := tmp_path / "traffic.xlsx") as writer:
        pd.DataFrame({"prompt": [TEXT]}).to_excel(writer, sheet_name="Sheet1", index=False)
        pd.DataFrame().to_excel(writer, sheet_name="Sheet2")
    pd.DataFrame({"messages": [json.dumps([USER])]}).to_csv(tmp_path / "traffic.csv", index=False)
    assert read(book, encoder).prompt == TEXT
    assert read(tmp_path / "traffic.csv", encoder).prompt == encoder.conversation([USER])
