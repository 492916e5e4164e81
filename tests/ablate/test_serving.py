"""`ablate --serve` gives what our own engine gives, or nothing, and leaves nothing behind."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import threading
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from locos._ablate.server import Client, ReplyRequest, as_text
from locos._model.loading import Source
from locos._run.runner import Answered, Ranks
from locos._text.encoding import Encoder
from locos._text.probe import Probe
from locos._text.replies import ReplyRules

from support import mock_server
from support.commands import (
    detection,
    lines,
    locos,
    manifest,
    refused,
    succeeds,
    table,
    write_lines,
)
from support.shared import hub_model
from support.tiny import VOCAB, save_tiny, tiny_tokenizer

PLACES = ["Oslo", "Lima", "Kyiv", "Doha", "Bern", "Riga"]
CHECKING = 1  # The check asks for one token, and the tasks for more.


def completion(body, written, read=0, **choice):
    usage = {"prompt_tokens": read or len(body["prompt"]), "completion_tokens": written}
    return 200, {"choices": [{"text": "a", "finish_reason": "length", **choice}], "usage": usage}


class Mock:
    """Answers as vLLM does, by plain transformers. ``fault(path, body)`` may answer instead."""

    def __init__(self):
        self.starts, self.bodies, self.lock = [], [], threading.Lock()
        self.fault, self.load = lambda path, body: None, AutoModelForCausalLM.from_pretrained
        self.tokenizer, self.relay = tiny_tokenizer(), mock_server.serve(self.answer)
        program = shlex.join([sys.executable, mock_server.__file__])
        self.command = f"{program} {{model}} {{port}} {self.relay.server_port}"

    def answer(self, path, body):
        with self.lock:
            if path == "/start":
                self.starts.append(body)
                self.model = self.load(body["model"])
            if found := self.fault(path, body):
                return found
            if path != "/v1/completions":
                return 200, {}
            assert body["model"] == self.starts[-1]["model"]
            self.bodies.append(body)
            prompt, most = body["prompt"], body["max_tokens"]
            whole = self.model.generate(torch.tensor([prompt]), max_new_tokens=most)
            tokens = whole[0, len(prompt) :].tolist()
            reason = "stop" if tokens[-1] == self.tokenizer.eos_token_id else "length"
            text = self.tokenizer.decode(tokens)
            return self.respond(body, tokens, text, reason)

    def respond(self, body, tokens, text, reason):
        return completion(body, len(tokens), text=text, token_ids=tokens, finish_reason=reason)

    @property
    def replies(self):
        return [body for body in self.bodies if body["max_tokens"] > CHECKING]


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("locos._run.sources.CALIBRATION_PROMPTS", 3)


@pytest.fixture
def server(tiny_run):
    """Whatever a test does, no process and no checkpoint is left."""
    mock = Mock()
    threading.Thread(target=mock.relay.serve_forever, args=[0.01], daemon=True).start()
    yield mock
    mock.relay.shutdown()
    mock.relay.server_close()
    for pid in (pid for start in mock.starts for pid in start["pids"]):
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert not list(tiny_run.rglob("config.json"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.fixture
def task(tmp_path):
    rows = [
        {"context": f"The rain fell all day. Maya went to {p}.", "question": "Where?", "answer": p}
        for p in PLACES
    ]
    return write_lines(tmp_path / "task.jsonl", rows)


def ablation(run, task, *more):
    sizes = "--heads", "locos", "--k", 6, "--trials", 6, "--max-new-tokens", 4
    return "ablate", run, "--tasks", task, *sizes, "--mode", "output-mean", "--device", "cpu", *more


def replies(run):
    outputs = lines(run / "ablation_outputs.jsonl")
    return {(o["task"], o["heads"], o["k"], o["id"]): (o["output"], o["ending"]) for o in outputs}


def test_served_replies_are_our_own(server, tiny_run, task, tmp_path, monkeypatch):
    own, more = shutil.copytree(tiny_run, tmp_path / "own"), ["--k", "4,6", "--trials", 3]
    tasks, loaded, load = f"{task},probes,text", [], Source.model
    succeeds(*ablation(own, tasks, *more))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setattr(Source, "model", lambda self: loaded.append(load(self)) or loaded[-1])
    held = []
    server.fault = lambda *_: held.append(sum(p.numel() for m in loaded for p in m.parameters()))
    succeeds(*ablation(tiny_run, tasks, *more, "--serve", server.command + " '$HOME; {a}' *"))

    assert replies(tiny_run) == replies(own)
    assert len({output for output, _ in replies(own).values()}) > 10
    assert len(server.starts) == 3
    assert server.starts[0]["more"] == ["$HOME; {a}", "*"]
    assert set(held) == {0}
    kept = [row for row in table(own / "ablation.csv") if row["metric"] != "gold_logprob"]
    assert table(tiny_run / "ablation.csv") == kept
    outputs = lines(tiny_run / "ablation_outputs.jsonl")
    assert all((o["gold_logprob"] is None) == (o["task"] != "text") for o in outputs)

    # Replies of our own engine, with their log-probabilities, can join those of a server.
    succeeds(*ablation(tiny_run, task, *more, "--k", 2))
    monkeypatch.setattr("locos._report.figures._saved", lambda *_: b"<svg/>")
    succeeds("report", tiny_run)
    assert len(server.starts) == 3


def test_each_sampled_reply_has_its_own_seed_under_every_ablation(server, tiny_run, task):
    sampled = "--temperature", 0.6, "--top-p", 0.9, "--top-k", 20, "--seeds", 2
    succeeds(*ablation(tiny_run, task, *sampled, "--serve", server.command))
    assert {(b["temperature"], b["top_p"], b["top_k"]) for b in server.replies} == {(0.6, 0.9, 20)}
    assert {(b["min_p"], *b["samplers"], b.get("logprobs")) for b in server.replies} == {
        (0, "temperature", "top_k", "top_p", None)
    }
    seeds = [body["seed"] for body in server.replies]
    assert (len(server.starts), len(seeds), len({*seeds})) == (2, 24, 12)


@pytest.mark.parametrize("fault", ["biases", "intact"])
def test_a_server_that_runs_another_model_is_caught(server, tiny_run, tiny_folder, task, fault):
    def load(path):
        path = tiny_folder if fault == "intact" else path
        return AutoModelForCausalLM.from_pretrained(path, attention_bias=False)

    server.load = load
    result = locos(*ablation(tiny_run, task, "--serve", server.command))
    assert result.status == 1
    assert "does not give the checkpoint's replies" in result.stderr
    assert not server.replies


def test_a_server_in_bfloat16_is_trusted(server, tiny_run, task):
    server.load = lambda path: AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    succeeds(*ablation(tiny_run, task, "--serve", server.command))
    assert len(server.replies) == 12


def test_a_server_that_cannot_be_checked_is_not_used(server, tiny_run, task, monkeypatch):
    monkeypatch.setattr("locos._ablate.serving._MIN_MARGIN", 1000)
    result = succeeds(*ablation(tiny_run, task, "--serve", server.command))
    assert "could not be checked" in result.stderr
    assert not server.starts
    assert len(replies(tiny_run)) == 12


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_carries_on(server, tiny_run, task, number, request):
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt(_path, body):
        if len(server.starts) == 2 and body.get("max_tokens") == CHECKING:
            server.fault = lambda *_: None
            os.kill(os.getpid(), number)

    server.fault, command = interrupt, ablation(tiny_run, task, "--serve", server.command)
    assert "Interrupted" in locos(*command).stderr
    (tiny_run / "work/served").mkdir()
    (tiny_run / "work/served/config.json").write_text("As SIGKILL would leave it.")
    succeeds(*command)
    assert (len(server.starts), len(server.replies), len(replies(tiny_run))) == (3, 12, 12)


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("/start", (200, {"die": "No GPU"}), ["status 3 before it was ready", "No GPU"]),
        ("/health", (503, {}), ["was not ready"]),
        ("/v1/completions", (200, {"die": "Crash"}), ["stopped answering", "Crash"]),
        ("/v1/completions", (400, {"error": "Too long"}), ["400", "Too long"]),
        ("/v1/completions", (500, {"error": "No memory"}), ["500", "No memory"]),
    ],
)
def test_a_failing_server_is_reported(server, tiny_run, task, monkeypatch, path, answer, message):
    def fault(at, body):
        if at == "/health" == path:
            late = SimpleNamespace(monotonic=lambda: float("inf"))
            monkeypatch.setattr("locos._ablate.server.time", late)
        return at == path and answer

    server.fault = fault
    result = locos(*ablation(tiny_run, task, "--mode", "output-zero", "--serve", server.command))
    assert result.status == 1
    assert all(part in result.stderr for part in message), result.stderr


def whole(body, **changes):
    return completion(body, 4, **{"token_ids": [70, 71, 72, 73], **changes})


NONSENSE = {
    "no tokens": (lambda b: completion(b, 0, text="", token_ids=[]), "at 0 of 4 tokens"),
    "no text": (lambda b: completion(b, 4, text=""), "1 to 4 tokens"),
    "no end": (lambda b: completion(b, 0, text="", finish_reason="stop"), "1 to 4 tokens"),
    "its own context limit": (lambda b: completion(b, 2, token_ids=[70, 71]), "at 2 of 4 tokens"),
    "too many tokens": (lambda b: completion(b, 5, token_ids=[70] * 5), "1 to 4 tokens"),
    "miscounted": (lambda b: whole(b, token_ids=[70]), "1 to 4 tokens"),
    "large id": (lambda b: whole(b, token_ids=[70, 71, 72, VOCAB]), "outside the vocabulary"),
    "negative id": (lambda b: whole(b, token_ids=[70, -1, 72, 73]), "outside the vocabulary"),
    "ids as text": (lambda b: whole(b, token_ids=["70"] * 4), "token_ids.0"),
    "text as null": (lambda b: whole(b, text=None), "choices.0.text"),
    "broken off": (lambda b: whole(b, finish_reason="abort"), "abort"),
    "another prompt": (lambda b: whole(b, read=5), "read 5 tokens"),
    "no usage": (lambda b: (200, {"choices": whole(b)[1]["choices"]}), "usage.prompt_tokens"),
    "no choice": (lambda b: (200, whole(b)[1] | {"choices": []}), "choices"),
    "an error": (lambda b: (200, whole(b)[1] | {"error": "Overloaded"}), "Overloaded"),
    "a page": (lambda _: (200, b"<html>Sign in \xff</html>"), "<html>Sign in"),
    "status 500": (lambda _: (500, {"error": "Overloaded"}), "Overloaded"),
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_is_not_stored(server, tiny_run, task, kind):
    (answer, message), before = NONSENSE[kind], manifest(tiny_run)
    server.fault = lambda _, body: body.get("max_tokens", 0) > CHECKING and answer(body)
    command = ablation(tiny_run, task, "--mode", "output-zero")
    result = locos(*command, "--serve", server.command)
    assert result.status == 1
    assert "Error: The server " in result.stderr
    assert message in result.stderr
    assert manifest(tiny_run) == before
    succeeds(*command)
    assert None not in [o["gold_logprob"] for o in lines(tiny_run / "ablation_outputs.jsonl")]


def test_a_first_request_that_stalls_is_given_up(server, tiny_run, task, monkeypatch):
    monkeypatch.setattr("locos._ablate.server._FIRST_REPLY_TIMEOUT", 0.01, raising=False)
    over = threading.Event()
    server.fault = lambda path, _: path == "/v1/completions" and over.wait(20) and (200, {})
    result = locos(*ablation(tiny_run, task, "--mode", "output-zero", "--serve", server.command))
    over.set()
    assert "The server finished no reply in 0.01 s" in result.stderr


def test_llama_cpp_s_ways_give_our_own_replies(server, tiny_run, task, tmp_path):
    """It gives ids among its logprobs, has more end tokens, and its slots overflow together."""
    own, seen = shutil.copytree(tiny_run, tmp_path / "own"), set()

    def respond(body, tokens, text, reason):
        if body["max_tokens"] > CHECKING:
            if (key := (len(server.starts), *body["prompt"])) not in seen:
                seen.add(key)
                return 500, {"error": "Context size has been exceeded."}
            if "Oslo" in server.tokenizer.decode(body["prompt"]):
                tokens, text, reason = tokens[:1], "", "stop"
        pieces = {"content": [{"id": token, "token": ""} for token in tokens]}
        listed = pieces if body.get("logprobs") else None
        return completion(body, len(tokens), text=text, finish_reason=reason, logprobs=listed)

    server.respond = respond
    succeeds(*ablation(own, task))
    succeeds(*ablation(tiny_run, task, "--serve", server.command))
    assert replies(tiny_run) == replies(own)
    outputs = lines(tiny_run / "ablation_outputs.jsonl")
    assert sum(o["gold_logprob"] is None for o in outputs) == 10


SECRETS = ["hf_Zq81LmVx0Tt4", "k9", "Wn4pXe7", "Yc3%40uB8rTw", "Gd5äQj2s", "Rv6inHeRiTed"]
# Also as a server may write them: decoded, escaped and cut short.
TRACES = re.compile(r"Zq81Lm|Vx0Tt4|\bk9\b|Wn4pXe7|uB8rTw|Qj2s|Rv6inH")


@pytest.mark.parametrize("ending", ["well", "dies", "refuses", "nonsense", "cannot start"])
def test_no_secret_is_stored_or_shown(server, tiny_run, task, monkeypatch, ending):
    variable, short, joined, password, accented, inherited = SECRETS
    monkeypatch.setenv("API_KEY", inherited)
    options = f"--hf-token {short} --api-key={joined} --proxy 'x://me:{password}@y/{accented}'"
    command = f"HF_TOKEN={variable} {server.command} {options}"
    echo = json.dumps(["Bad login", *SECRETS, "Yc3@uB8rTw", variable[:10], variable[10:]])
    answers = {"dies": (200, {"die": echo}), "refuses": (401, echo), "nonsense": (200, echo)}
    server.fault = lambda path, _: path == "/v1/completions" and answers.get(ending)
    serve = {"well": [f"--serve=env {command}"], "cannot start": ["--serve", command]}
    serve = serve.get(ending, ["--serve", f"env {command}"])
    asked = ablation(tiny_run, task, "--mode", "output-zero", "--json", "--debug")
    result = locos(*asked, *serve, *["--serve", serve[-1].removeprefix("--serve=")])
    assert result.status == {"well": 0, "cannot start": 2}.get(ending, 1)
    assert ("Bad login" in result.stderr) == (ending in answers)
    if ending == "well":
        assert manifest(tiny_run)["commands"][-1][-3:] == ["--serve=SERVER", "--serve", "SERVER"]
        assert "'--api-key=***'" in (tiny_run / "work/server.log").read_text()
        monkeypatch.setattr("locos._report.figures._saved", lambda *_: b"<svg/>")
        succeeds("report", tiny_run)
    texts = [f for f in tiny_run.rglob("*") if f.suffix in (".json", ".html", ".log", ".jsonl")]
    for text in (result.stdout, result.stderr, *(f.read_text(errors="replace") for f in texts)):
        assert not TRACES.findall(text)


def test_what_cannot_be_served_is_refused_before_a_server_starts(server, tiny_run, task, tmp_path):
    def message(command, *more, run=tiny_run):
        return refused(*ablation(run, task, "--serve", command, *more))

    assert "{port}" in message("vllm serve {model}")
    assert "split" in message("vllm serve '{model} {port}")
    assert "not a program" in message("A=1 " + server.command)
    assert "--scope decode" in message(server.command, "--scope", "decode")
    model, run = save_tiny(tmp_path / "mistral", "mistral"), tmp_path / "other"
    succeeds(*detection(model, run, "--trials", 4, "--lengths", 200))
    said = message(server.command, run=run)
    assert "needs a bias" in said
    assert "Calibrating" not in said
    assert not server.starts


def test_torchrun_is_refused(server, tiny_run, task, monkeypatch):
    monkeypatch.setattr("locos._run.workspace.joined", lambda: nullcontext(Ranks(0, 2)))
    monkeypatch.setattr(Ranks, "wait", lambda _: None)
    assert "torchrun" in refused(*ablation(tiny_run, task, "--serve", server.command))


class Scripted:
    """A server that knows only text, and always says the same."""

    def __init__(self, text, reason):
        self.choice = {"text": text, "finish_reason": reason}

    def try_request(self, _body):
        return None

    def completions(self, bodies):
        read = len(tiny_tokenizer()(bodies[0]["prompt"]).input_ids)
        yield 0, json.dumps(completion({}, bodies[0]["max_tokens"], read, **self.choice)[1])


@pytest.mark.parametrize(
    ("text", "reason", "thinks", "output", "ending"),
    [
        (" Oslo", "stop", False, "Oslo", "end"),
        (" Oslo\nLima", "length", False, "Oslo", "line"),
        ("\ufffd" * 9, "length", False, "\ufffd" * 9, "limit"),
        ("<think>Lima?\nNo.</think>\n\nOslo", "stop", True, "Oslo", "end"),
        ("<think>" + " the" * 5000, "length", True, "", "thinking-limit"),
        ("<think>Hm.</think>" + " the" * 20, "stop", True, " ".join(["the"] * 9), "limit"),
    ],
    ids=range(6),
)
def test_our_stop_rules_apply_to_a_served_text(text, reason, thinks, output, ending):
    encoder = Encoder(tiny_tokenizer(), thinks)
    trial = encoder.encode(Probe("1", "Maya went to Oslo.", "Where?", ("Oslo",), ((0, 4),), "g"))
    asked = ReplyRequest(trial, ReplyRules(encoder, (), 9), None)
    found = Client(Scripted(text, reason), encoder, VOCAB).answers([asked])
    assert list(found) == [(0, Answered(output, None, ending))]


def test_thinking_marks_survive_characters_that_llama_cpp_lists_in_part():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    encoder = Encoder(tokenizer, True)
    trial = encoder.encode(Probe("1", "Maya went to Oslo.", "Where?", ("Oslo",), ((0, 4),), "g"))
    written = ["<think>", "L", "</think>", "O", "🦜"]
    texts = [re.sub("<.*>", "", text) for text in written]
    pieces = [
        {"id": tokenizer(whole).input_ids[-1], "token": text}
        for whole, text in zip(written, texts, strict=True)
    ]
    choice = {"text": "".join(texts), "finish_reason": "stop", "logprobs": {"content": pieces}}
    llama = SimpleNamespace(
        try_request=lambda _: "{}",
        completions=lambda bodies: [(0, json.dumps(completion(bodies[0], 8, **choice)[1]))],
    )
    asked = ReplyRequest(trial, ReplyRules(encoder, (), 9), None)
    found = Client(llama, encoder, len(tokenizer)).answers([asked])
    assert list(found) == [(0, Answered("O🦜", None, "end"))]


def test_a_prompt_sent_as_text_gets_its_bos_once():
    encoder = Encoder(tiny_tokenizer(bos=True))
    tokens = tuple(encoder.tokenizer("The rain fell.").input_ids)
    assert as_text(encoder, tokens) == "The rain fell."
    assert as_text(encoder, tokens[1:]) is None


def test_transformers_serve_gives_our_own_replies(tiny_run, task, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    own = shutil.copytree(tiny_run, tmp_path / "own")
    # The intact model's replies are stored first, so that one server is enough.
    for run in (own, tiny_run):
        succeeds(*ablation(run, task, "--k", 1))
    succeeds(*ablation(own, task))
    program = shlex.join([sys.executable, "-m", "transformers.cli.transformers", "serve"])
    command = program + " {model} --port {port} --host 127.0.0.1 --device cpu"
    succeeds(*ablation(tiny_run, task, "--serve", command))
    assert replies(tiny_run) == replies(own)
    outputs = lines(tiny_run / "ablation_outputs.jsonl")
    assert [o["k"] for o in outputs if o["gold_logprob"] is None] == [6] * 6


def test_llama_server_gives_our_own_replies(task, tmp_path):
    """The manual's command. The converter knows only published tokenizers, so the model is real."""
    if not all(map(shutil.which, ("llama-server", "convert_hf_to_gguf.py"))):
        pytest.skip("needs llama-server and convert_hf_to_gguf.py on the PATH: see docs/serving.md")
    if not all(map(find_spec, ("gguf", "sentencepiece"))):
        pytest.skip("llama.cpp's converter needs the packages gguf and sentencepiece")
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    command = re.search(r"--serve '(sh -c .*llama-server.*)'", manual)[1]
    # The converter runs in the first Python on the PATH. The context is too small for all slots.
    path = f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = shlex.join(["env", path, "LLAMA_ARG_CTX_SIZE=256", "LLAMA_ARG_THREADS=1"])
    model, run = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "run"
    succeeds(*detection(model, run, "--trials", 2, "--lengths", 150, "--detectors", "locos"))
    options = "--k", 20, "--mode", "query-mean", "--max-new-tokens", 12
    # The intact model's replies are stored first, so that one server is enough.
    succeeds(*ablation(run, task, *options, "--k", 1))
    own = shutil.copytree(run, tmp_path / "own")
    succeeds(*ablation(own, task, *options))
    succeeds(*ablation(run, task, *options, "--serve", f"{settings} {command}"))
    assert replies(run) == replies(own)
    outputs = lines(run / "ablation_outputs.jsonl")
    assert [o["k"] for o in outputs if o["gold_logprob"] is None] == [20] * 6
