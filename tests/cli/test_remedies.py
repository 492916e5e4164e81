"""A job that cannot work is refused at once, in a few lines that say what to do."""

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from support.commands import ablation, detection, on_rows, refused, write_lines
from support.tiny_trials import rows

# The Hub changed its HTTP library between the releases that are supported.
HTTPX = getattr(_http, "httpx2", None) or _http.httpx


def short(*args):
    message = refused(*args)
    assert len(message.splitlines()) <= 3
    assert len(message) < 500
    return message


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub in memory that gives every request one answer, and an empty cache."""
    requests = []

    def answering(status, code, *, offline=False):
        def answer(request):
            requests.append(request)
            return HTTPX.Response(status, headers={"X-Error-Code": code})

        hooks = {"request": [_http.hf_request_event_hook]}
        transport = HTTPX.MockTransport(answer)
        huggingface_hub.set_client_factory(
            lambda: HTTPX.Client(transport=transport, event_hooks=hooks)
        )
        # The variable of this name is read once, on import.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        return requests

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield answering
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (403, "GatedRepo", "Accept its terms"),
        (404, "RepoNotFound", "Check the spelling"),
        (404, "RevisionNotFound", "Check --revision"),
    ],
)
def test_a_model_that_the_hub_withholds(status, code, remedy, hub, tmp_path):
    requests = hub(status, code)
    message = short(*detection("some/model", tmp_path / "run"))
    assert requests
    assert "some/model" in message
    assert remedy in message
    assert not (tmp_path / "run").exists()


def test_a_model_that_is_not_cached_when_offline(hub, tmp_path):
    requests = hub(200, "", offline=True)
    assert "unset HF_HUB_OFFLINE" in short(*detection("some/model", tmp_path / "run"))
    assert not requests


def test_a_model_folder_that_is_missing_or_empty(tmp_path):
    model, run = tmp_path / "model", tmp_path / "run"
    assert "Give a folder or a Hub id" in short(*detection(model, run))
    model.mkdir()
    assert str(model) in short(*detection(model, run))
    assert not run.exists()


@pytest.mark.parametrize(
    ("options", "cause", "remedy"),
    [
        (["--lengths", 5000], "context of 2048 tokens", "Lower --lengths"),
        (["--lengths", 20], "too short", "Use --lengths"),
        (["--k", 13], "has 12 heads", "Lower --k"),
        (["--heads", "qr"], "neither a file nor", "layer-random"),
        (["--dtype", "int3"], "--dtype int3", "bfloat16"),
        (["--device", "abacus"], "--device abacus", "cpu"),
    ],
)
def test_a_study_that_cannot_finish_never_starts(options, cause, remedy, tiny_folder, tmp_path):
    args = detection(tiny_folder, tmp_path / "run", "--ablation-trials", 4, *options)
    message = short("study", *args[1:])
    assert cause in message
    assert remedy in message
    assert not (tmp_path / "run").exists()


def test_a_long_prompt_is_named_and_not_truncated(tiny_folder, tmp_path):
    probes = write_lines(tmp_path / "probes.jsonl", [rows()[0], rows(300)[0] | {"id": "saga"}])
    message = short(*on_rows(tiny_folder, tmp_path / "run", probes))
    assert all(words in message for words in ("saga", "context of 2048", "use shorter texts"))
    assert not (tmp_path / "run").exists()


def test_more_heads_than_a_model_or_a_file_has(tiny_run, tmp_path):
    assert "the model has 12 heads. Lower --k" in short(*ablation(tiny_run, "--k", 13))
    export = "export", tiny_run, "--format", "csv", "-o", tmp_path / "heads.csv"
    assert "choose 1 to 12" in short(*export, "--k", 13)
    (tmp_path / "heads.txt").write_text("0-1")
    assert "Lower --k" in short(*ablation(tiny_run, "--heads", tmp_path / "heads.txt"))
    (tmp_path / "heads.txt").write_text("0-1, 3-0")
    assert "3-0" in short(*ablation(tiny_run, "--heads", tmp_path / "heads.txt"))
