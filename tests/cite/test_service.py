"""examples/cited_answers.py, on a tiny model."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from support.tiny import tiny_model, tiny_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "cited_answers.py"
FILES = {
    "keys": "Yuki keeps the key.\n\nThe shed is red. Noor built it.",
    "weather": "It rained all week.\n\nThe road was closed.",
}
REQUESTS = [
    {"question": "Who keeps the key?"},
    {"question": "What was closed?", "answer": "The road was closed. It was red."},
    {"question": "Who built it?", "history": [["user", "Hi"], ["assistant", "Hello"]]},
    {"question": "How long did it rain?", "answer": "All week [1]."},
    {"question": "Why?", "answer": " "},
]


@pytest.mark.filterwarnings("ignore:Answers cut")
def test_simultaneous_requests_get_what_they_get_alone(tiny_folder, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    for name, text in FILES.items():
        (tmp_path / f"{name}.txt").write_text(text)
    retriever = example["paragraph_retriever"](tmp_path, str(tiny_folder))
    options = {"checker": None, "max_new_tokens": 3}
    with TestClient(
        example["service"](retriever, tiny_model(), tiny_tokenizer(), **options)
    ) as app:

        def ask(request):
            reply = app.post("/ask", json=request)
            return reply.status_code, reply.json()

        alone = [*map(ask, REQUESTS)]
        with ThreadPoolExecutor(10) as threads:
            assert [*threads.map(ask, REQUESTS * 2)] == alone * 2
    assert [status for status, _ in alone] == [200, 200, 200, 200, 422]
    assert [cited["generated"] for _, cited in alone[:4]] == [True, False, True, False]
    assert "`answer` is blank" in alone[4][1]["detail"]
    found = retriever.invoke(REQUESTS[1]["question"])
    source = alone[1][1]["statements"][0]["sources"][0]
    assert found[source["passage"]].page_content[source["start"] : source["end"]] == source["text"]
