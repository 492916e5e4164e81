"""Filling a run's journal from a server, which is started once for each ablated model."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection, HTTPException
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from threading import Thread
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import unquote

from pydantic import AliasPath, BaseModel, Field, ValidationError
from torch import Tensor

from locos._ablate.stage import AblationStage, ablation_jobs
from locos._errors import InputError, LocosError, warn
from locos._model.checkpoint import require_holdable, write_checkpoint
from locos._model.decoding import Sampling
from locos._model.edits import Means
from locos._model.engine import Engine
from locos._model.loading import eos_ids
from locos._names import Ablation, Mode
from locos._run.runner import Answered, request_for
from locos._run.workspace import Workspace
from locos._text.encoding import THINKING_MARKS, Encoder, Trial
from locos._text.replies import ReplyRules, StopTest

Tokens = tuple[int, ...]

_HOST = "127.0.0.1"
# Enough to fill a GPU's batch, and fewer than a process may have files open.
_AT_ONCE = 200
# In seconds. A large model is loaded and compiled for many minutes.
_TO_START, _TO_GREET, _TO_BEGIN, _TO_REPLY, _TO_STOP = 3600, 30, 300, 3600, 20
_LOG_LINES = 20


def command_words(command: str) -> list[str]:
    if os.name != "posix":
        raise InputError("--serve needs Linux or macOS.")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--serve cannot be split into words: {error}.") from error
    if not ("{model}" in command and "{port}" in command):
        raise InputError("--serve needs {model} and {port}: 'vllm serve {model} --port {port}'.")
    if not shutil.which(words[0]):
        raise InputError("--serve: its first word is no program. No shell reads this command.")
    return words


@dataclass
class ServerError(Exception):
    """``running`` makes the message, since what the server said may hold a secret."""

    what: str
    said: str = ""
    status: int = 200


@dataclass(frozen=True)
class Server:
    # Servers name a model by the path that they were given.
    model: str
    port: int
    pool: ThreadPoolExecutor

    def first(self, body: Mapping[str, Any]) -> str | None:
        """The response to a request that takes no work, or None if it is refused as invalid."""
        try:
            return next(self.completions([body], _TO_BEGIN))[1]
        except ServerError as error:
            if error.status not in (400, 422):
                raise
            return None

    def completions(
        self, bodies: Sequence[Mapping[str, Any]], seconds: float = _TO_REPLY
    ) -> Iterator[tuple[int, str]]:
        """Each body's index and response, as they come."""
        done, failed = SimpleQueue[Future[tuple[int, str]]](), []
        indices = {self.pool.submit(self._post, body): at for at, body in enumerate(bodies)}
        for future in indices:
            future.add_done_callback(done.put)
        while indices:
            try:
                future = done.get(timeout=seconds)
            except Empty:
                raise ServerError(f"finished no reply in {seconds} s") from None
            at, (status, content) = indices.pop(future), future.result()
            if status == 200:
                yield at, content
            elif status == 500 and len(bodies) > 1:
                failed.append(at)
            else:
                raise ServerError(f"answered {status}", content, status)
        # llama.cpp's slots share one context. Prompts that overflow it together may fit alone.
        for at in failed:
            yield at, next(self.completions([bodies[at]]))[1]

    def wait_until_ready(self, process: Popen[bytes]) -> None:
        deadline = time.monotonic() + _TO_START
        while process.poll() is None:
            with suppress(OSError, HTTPException):
                if self._request("GET", "/health", None, _TO_GREET)[0] == 200:
                    return
            if time.monotonic() > deadline:
                raise ServerError(f"was not ready on port {self.port} after {_TO_START} s")
            time.sleep(0.1)
        raise ServerError(f"ended with status {process.returncode} before it was ready")

    def _post(self, body: Mapping[str, Any]) -> tuple[int, str]:
        try:
            return self._request("POST", "/v1/completions", {"model": self.model, **body}, None)
        except (OSError, HTTPException) as error:
            raise ServerError("stopped answering", str(error)) from error

    def _request(self, verb: str, path: str, body: Any, timeout: int | None) -> tuple[int, str]:
        # Unlike urllib, http.client takes no proxy from the environment and follows no redirect.
        with closing(HTTPConnection(_HOST, self.port, timeout=timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request(verb, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def running(words: Sequence[str], model: Path, log: Path) -> Iterator[Server]:
    with socket.socket() as free:
        free.bind((_HOST, 0))
        port = free.getsockname()[1]
    redact, pool = redactor(words), ThreadPoolExecutor(_AT_ONCE)
    words = [word.replace("{port}", str(port)).replace("{model}", str(model)) for word in words]
    with log.open("w", buffering=1, encoding="utf-8") as output:
        process = Popen(words, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True)
        copying = Thread(target=_copy, args=[process.stdout, output, redact], daemon=True)
        try:
            try:
                copying.start()
                server = Server(str(model), port, pool)
                server.wait_until_ready(process)
                yield server
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                _stop(process)
                copying.join(_TO_STOP)
        except ServerError as error:
            end = log.read_text(encoding="utf-8").splitlines()[-_LOG_LINES:]
            fault = f"The server {error.what}. {redact(error.said)[:500]}".rstrip()
            raise LocosError("\n".join([fault, f"The end of {log}:", *end])) from None


@contextmanager
def interruptible() -> Iterator[None]:
    """A signal that would end this process on the spot unwinds it instead, as Ctrl-C does."""
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    try:
        for each in fatal:
            signal.signal(each, signal.default_int_handler)
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def _copy(pipe: IO[bytes], log: IO[str], redact: Callable[[str], str]) -> None:
    with pipe:
        log.writelines(redact(line.decode(errors="replace")) for line in pipe)


def _stop(process: Popen[bytes]) -> None:
    """The whole group, since it is a server's workers that hold the GPU."""
    # macOS answers with the second error for a group of dead processes.
    gone = ProcessLookupError, PermissionError
    try:
        with suppress(*gone, TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_TO_STOP)
    finally:
        with suppress(*gone):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Asked(NamedTuple):
    trial: Trial
    rules: ReplyRules
    sampling: Sampling | None


class _Piece(BaseModel, strict=True):
    id: int
    token: str


def _in_choice(*path: str, **default: Any) -> Any:
    return Field(validation_alias=AliasPath("choices", 0, *path), **default)


class _Response(BaseModel, strict=True):
    error: None = None
    choices: tuple[Any]
    text: str = _in_choice("text")
    finish_reason: Literal["stop", "length"] = _in_choice("finish_reason")
    # vLLM gives the first, llama.cpp the second, and transformers neither.
    token_ids: Tokens | None = _in_choice("token_ids", default=None)
    pieces: tuple[_Piece, ...] = _in_choice("logprobs", "content", default=())
    read: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    written: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))


class _Reply(NamedTuple):
    tokens: Tokens
    # The server's own tokens, and not those of its text.
    is_exact: bool
    has_ended: bool


def as_text(encoder: Encoder, tokens: Tokens) -> str | None:
    """A text that a server will turn into just these tokens. It may add the first one itself."""
    texts = (encoder.decode(tokens[start:], special=True) for start in (0, 1))
    return next((t for t in texts if tuple(encoder.tokenizer(t).input_ids) == tokens), None)


class Client:
    """Most servers take token ids. ``transformers serve`` refuses those, and their fields."""

    def __init__(self, server: Server, encoder: Encoder, vocabulary: int) -> None:
        self._server, self._encoder, self._vocabulary = server, encoder, vocabulary
        self._takes_ids = self._gives_ids = True
        first = server.first(self._body(self._tokens("a"), 1, None))
        self._takes_ids = first is not None
        self._gives_ids = bool(first and re.search(r'"token_ids":\s*\[', first))
        # In a reply that comes as text, special tokens are left out.
        closings = THINKING_MARKS.values()
        self._hides_marks = any(
            encoder.decode(tokens) != encoder.decode(tokens, special=True)
            for tokens in map(self._tokens, closings)
        )

    def can_answer(self, asked: Asked) -> bool:
        if self._takes_ids:
            return True
        hidden = asked.rules.encoder.thinks and self._hides_marks
        return not hidden and as_text(self._encoder, asked.trial.tokens) is not None

    def next_words(self, prompts: Sequence[Tokens]) -> list[str]:
        """The text of the likeliest token after each prompt."""
        found = dict(self._replies(prompts, [1] * len(prompts), [None] * len(prompts)))
        return [self._encoder.decode(found[at].tokens) for at in range(len(prompts))]

    def answers(self, every: Sequence[Asked]) -> Iterator[tuple[int, Answered]]:
        prompts = [a.trial.tokens for a in every]
        samplings = [request_for(*a).sampling for a in every]
        for at, reply in self._replies(prompts, [*map(_budget, every)], samplings):
            if answered := _answered(every[at], reply):
                yield at, answered

    def _replies(
        self, prompts: Sequence[Tokens], limits: Sequence[int], samplings: Sequence[Sampling | None]
    ) -> Iterator[tuple[int, _Reply]]:
        for at, content in self._server.completions([*map(self._body, prompts, limits, samplings)]):
            yield at, self._validated(content, len(prompts[at]), limits[at])

    def _validated(self, content: str, length: int, limit: int) -> _Reply:
        """Every reply passes through here."""
        try:
            got = _Response.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or "body"
            raise ServerError(f"gave no completion ({field}: {fault['msg']})", content) from None
        ids = got.token_ids or tuple(piece.id for piece in got.pieces)
        written = len(ids) if got.written is None else got.written
        ended = got.finish_reason == "stop"
        if got.read != length:
            raise ServerError(f"read {got.read} tokens in a prompt of {length}")
        if not all(0 <= token < self._vocabulary for token in ids):
            raise ServerError(f"gave a token outside the vocabulary of {self._vocabulary}", content)
        if not ended and written < limit:
            raise ServerError(f"cut a reply at {written} of {limit} tokens. Raise its context size")
        miscounted = len(ids) > written or (got.token_ids is not None and len(ids) < written)
        if miscounted or not 0 < written <= limit or not (ended or ids or got.text):
            raise ServerError(f"did not give 1 to {limit} tokens and their count", content)
        if len(ids) == written:
            return _Reply(ids, True, ended)
        # llama.cpp lists only the last token of a split character, and no text for a special one.
        pieces = (p.token or self._encoder.decode([p.id], special=True) for p in got.pieces)
        return _Reply(self._tokens("".join(pieces) or got.text), False, ended)

    def _body(self, prompt: Tokens, limit: int, sampling: Sampling | None) -> dict[str, Any]:
        temperature, top_p, top_k, seed = 0.0, 1.0, 0, 0
        if sampling:
            temperature, top_p, top_k = sampling.temperature, sampling.top_p, sampling.top_k
            seed = sampling.seed % 2**31
        body: dict[str, Any] = {"max_tokens": limit, "seed": seed}
        body |= {"temperature": temperature, "top_p": top_p}
        if self._takes_ids:
            body |= {"return_token_ids": True, "skip_special_tokens": False}
            body |= {} if self._gives_ids else {"logprobs": 1}
            # llama.cpp has more samplers by default, and applies the temperature last.
            body |= {"min_p": 0.0, "samplers": ["temperature", "top_k", "top_p"]}
            return {**body, "prompt": prompt, "top_k": top_k or -1}
        settings = json.dumps({"do_sample": bool(sampling), "top_k": top_k})
        return {**body, "prompt": as_text(self._encoder, prompt), "generation_config": settings}

    def _tokens(self, text: str) -> Tokens:
        return tuple(self._encoder.tokenizer(text, add_special_tokens=False).input_ids)


def _answered(asked: Asked, reply: _Reply) -> Answered | None:
    """The server writes on past our stop rules, so they are applied afterwards."""
    (trial, rules, _), tokens = asked, reply.tokens
    # A text may split into more tokens than it was written in. The server has counted.
    if not (reply.is_exact or rules.encoder.thinks):
        rules = replace(rules, max_new_tokens=len(tokens) + 1)
    for count, ending in enumerate(map(StopTest(rules, trial), tokens), 1):
        if ending:
            return Answered(rules.text(trial, tokens[:count]), None, ending)
    if reply.is_exact:
        # It stopped at a token that is no end to our engine, which will write this reply.
        return None
    is_full = len(trial.tokens) + _budget(asked) == rules.encoder.limit
    cut = "context-limit" if is_full else "limit"
    return Answered(rules.text(trial, tokens), None, "end" if reply.has_ended else cut)


def _budget(asked: Asked) -> int:
    most, context = asked.rules.token_limit, asked.rules.encoder.limit
    return min(most, context - len(asked.trial.tokens)) if context else most


# A server may cut, wrap or escape a secret. So many characters in a row give a part of one away.
_RUN = 6
_WORD = re.compile(rf"[^\W_]+|[^\w\s]{{{_RUN},}}")
_NO_VALUE = re.compile(r"\{model\}|\{port\}|(?<!\S)--[a-z-]+(?![^\s=])")


def redactor(command: Sequence[str]) -> Callable[[str], str]:
    """Hides what a server echoes of its command, but for option names, and of its environment."""
    values = _NO_VALUE.sub(" ", " ".join(command[1:]))
    values += f" {unquote(values)} {json.dumps(values)}"
    words = set(_WORD.findall(values))
    inherited = sorted((v for v in os.environ.values() if len(v) >= _RUN), key=len, reverse=True)

    def shown(match: re.Match[str]) -> str:
        word = match[0]
        runs = (word[at : at + _RUN] for at in range(len(word) - _RUN + 1))
        return "***" if word in words or any(run in values for run in runs) else word

    def redact(text: str) -> str:
        for value in inherited:
            text = text.replace(value, "***")
        return _WORD.sub(shown, text)

    return redact


# Canaries are looked for in this many prompts, in the last tokens of each and in its answer.
_PROMPTS, _POSITIONS = 16, 64
# A token is certain if it leads by this many nats: four steps of a bfloat16 logit of 16 to 32.
_LEAD = 0.5
# Of this many canaries a quarter may go wrong, since rounding errors have a long tail.
_CANARIES = 8
_ANY = "another model"


@dataclass
class _Model:
    """One ablated model, and by journal key the replies that are missing for it."""

    name: str
    ablation: Ablation
    calibration: Sequence[Trial]
    missing: dict[str, Asked] = field(default_factory=dict)


def serve_replies(words: Sequence[str], space: Workspace, stage: AblationStage) -> None:
    """What a server cannot give, or cannot be trusted with, is left for our own engine."""
    folder, models = (space.run.path / "work" / "served").resolve(), _models(space, stage)
    # A command that was killed may have left one.
    shutil.rmtree(folder, ignore_errors=True)
    for model in models:
        require_holdable(space.load_engine(), model.ablation)
    # By mode, the wrong models that canaries have shown the server not to be running.
    ruled_out: set[tuple[str, str]] = set()
    with interruptible():
        for model in models:
            try:
                _serve(words, space, model, folder, ruled_out)
            finally:
                shutil.rmtree(folder, ignore_errors=True)


def _models(space: Workspace, stage: AblationStage) -> list[_Model]:
    """The largest sets of heads come first: they show best what a server is running."""
    models: dict[str, _Model] = {}
    for workload in (each for each in stage.workloads if each.grade):
        conditions, rules = stage.conditions(workload), space.load_runner().with_eos(workload.rules)
        calibration, trials = stage.calibration(workload, conditions), stage.trials[workload.name]
        for job, names, sampling in ablation_jobs(workload, trials, conditions, calibration):
            missing = job.missing(space.journal)
            for (key, ablation), condition in zip(job.conditions, names, strict=True):
                name = f"{condition.heads}, k = {condition.k}" if key else "the intact model"
                # With no heads every mode is the same, and this one needs no means.
                own = ablation if key else Ablation(mode="output-zero")
                model = models.setdefault(key, _Model(name, own, calibration))
                for i in sorted(missing.get(key, ())):
                    model.missing[job.keys[i] + key] = Asked(trials[i], rules, sampling)
    servable = (each for each in models.values() if each.missing and each.ablation.scope == "all")
    return sorted(servable, key=lambda each: -len(each.ablation.heads))


def _serve(
    words: Sequence[str],
    space: Workspace,
    model: _Model,
    folder: Path,
    ruled_out: set[tuple[str, str]],
) -> None:
    runner, ablation = space.load_runner(), model.ablation
    engine, encoder = runner.engine, runner.encoder()
    means = runner.means(model.calibration, ablation) if ablation.needs_means else {}
    trials = {asked.trial.tokens: asked.trial for asked in model.missing.values()}
    found = find_canaries(engine, encoder, [*trials.values()], ablation, means)
    for alternative, own in found.items():
        if not own and (ablation.label, alternative) not in ruled_out:
            warn(
                f"No prompt tells {model.name} from {alternative}, so a server could not be "
                "checked. These replies are computed without one."
            )
            return
    note = {"model": space.model.name, "revision": space.model.revision}
    write_checkpoint(engine, runner.tokenizer, ablation, lambda: means, note, folder)
    # A server would take the model's own penalties and limits as its defaults.
    settings = {"eos_token_id": sorted(eos_ids(engine.hook.model, runner.tokenizer)) or None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    vocabulary = engine.hook.model.config.get_text_config(decoder=True).vocab_size
    # Writing the checkpoint edited the weights in place, and the server needs their memory.
    space.unload()
    with running(words, folder, folder.with_name("server.log")) as server:
        client = Client(server, encoder, vocabulary)
        require_ablated(client, found)
        ruled_out |= {(ablation.label, alternative) for alternative in found}
        keys = [key for key, asked in model.missing.items() if client.can_answer(asked)]
        # The server makes its own batches.
        with runner.progress(f"Serving, {model.name}", len(keys)) as advance:
            for at, reply in client.answers([model.missing[key] for key in keys]):
                runner.journal.put({keys[at]: reply})
                advance(1)


class Canary(NamedTuple):
    """A prompt after which the ablated model is certain of its next word."""

    prompt: Tokens
    word: str
    lead: float


def find_canaries(
    engine: Engine,
    encoder: Encoder,
    trials: Sequence[Trial],
    ablation: Ablation,
    means: Means | None,
) -> dict[str, list[Canary]]:
    """For each model that a server might run by mistake, prompts on which its next word differs.

    Only one token is compared, because rounding sends longer replies apart.
    """
    alternatives = {"the intact model": Ablation()} if ablation.heads else {}
    if ablation.heads and ablation.needs_means:
        zero: Mode = "output-zero" if ablation.hook_point == "output" else "query-zero"
        alternatives["the model without the biases that hold the means"] = replace(
            ablation, mode=zero
        )
    found: dict[str, list[Canary]] = {name: [] for name in (*alternatives, _ANY)}

    def word(token: int) -> str:
        return encoder.decode([token]).strip()

    for trial in trials[:: -(-len(trials) // _PROMPTS)]:
        text = trial.forcing.tokens + trial.gold
        start = max(len(text) - 1 - _POSITIONS, 1)
        if start >= len(text) - 1:
            continue
        best, tokens = _logits(engine, text[:-1], start, ablation, means).topk(2)
        own, leads = tokens[:, 0].tolist(), best[:, 0] - best[:, 1]
        against = {_ANY: (leads.tolist(), [""] * len(own))}
        for name, alternative in alternatives.items():
            logits = _logits(engine, text[:-1], start, alternative, means)
            theirs, picked = logits.max(-1)
            both = leads.minimum(theirs - logits.gather(1, tokens[:, :1])[:, 0])
            against[name] = both.tolist(), [*map(word, picked.tolist())]
        for name, columns in against.items():
            for at, (said, lead, other) in enumerate(zip(map(word, own), *columns, strict=True)):
                # Servers differ in how they spell a special token, a space or part of a character.
                if lead >= _LEAD and said not in ("", other) and "\ufffd" not in said:
                    found[name].append(Canary(text[: start + at + 1], said, lead))

    def clearest(own: list[Canary]) -> Iterator[Canary]:
        ranked = sorted({c.prompt: c for c in own}.values(), key=lambda c: -c.lead)
        return (canary for canary in ranked if as_text(encoder, canary.prompt))

    return {name: [*islice(clearest(own), _CANARIES)] for name, own in found.items()}


def require_ablated(client: Client, found: Mapping[str, Sequence[Canary]]) -> None:
    for alternative, own in found.items():
        said = client.next_words([canary.prompt for canary in own])
        wrong = [
            (c.word, word) for c, word in zip(own, said, strict=True) if word.strip() != c.word
        ]
        if len(wrong) > len(own) // 4:
            raise LocosError(
                f"The server does not give the checkpoint's replies: on {len(wrong)} of {len(own)} "
                f"prompts its next word differs, as {wrong[0][1]!r} for {wrong[0][0]!r}. It may be "
                f"running {alternative}.\nNone of these replies was stored. Some servers drop "
                "biases, which --mode query-zero and output-zero do not need."
            )


def _logits(
    engine: Engine, text: Tokens, start: int, ablation: Ablation, means: Means | None
) -> Tensor:
    cache = engine.prefix_cache()
    with engine.ablating(ablation, means):
        prefixes = cache.prefill([text[:start]])
        return cache.extend(prefixes, [text[start:]], [len(text) - start])[1][0].float()
