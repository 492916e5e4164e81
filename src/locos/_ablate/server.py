"""The inference server of --serve: starting it on loopback, stopping it, and requesting replies.

It may be vLLM, llama.cpp or ``transformers serve``: each has an OpenAI-style /v1/completions.
"""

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
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from threading import Thread
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import unquote

from pydantic import AliasPath, BaseModel, Field, ValidationError

from locos._errors import InputError, LocosError
from locos._model.decoding import Sampling
from locos._run.runner import Answered, request_for
from locos._text.encoding import THINKING_MARKS, Encoder, Trial
from locos._text.replies import ReplyRules, StopTest

Tokens = tuple[int, ...]

_HOST = "127.0.0.1"
# Enough to fill a GPU's batch, and below the usual limit on open files.
_CONCURRENT_REQUESTS = 200
# In seconds. Loading and compiling a large model takes many minutes.
_START_TIMEOUT, _HEALTH_TIMEOUT, _STOP_TIMEOUT = 3600, 30, 20
_FIRST_REPLY_TIMEOUT, _REPLY_TIMEOUT = 300, 3600
_LOG_LINES = 20


def command_words(command: str) -> list[str]:
    """Check the command of --serve, and split it."""
    if os.name != "posix":
        raise InputError("--serve needs Linux or macOS.")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--serve cannot be split into words: {error}.") from error
    if not ("{model}" in command and "{port}" in command):
        raise InputError("--serve needs {model} and {port}: 'vllm serve {model} --port {port}'.")
    if not shutil.which(words[0]):
        raise InputError("--serve: its first word is not a program. No shell reads this command.")
    return words


@dataclass
class ServerError(Exception):
    """``running`` turns it into a message, after it has redacted the server's ``output``."""

    # Completes the sentence "The server ...".
    what: str
    output: str = ""
    status: int = 200


@dataclass(frozen=True)
class Server:
    # Servers name a model by the path that they were given.
    model: str
    port: int
    pool: ThreadPoolExecutor

    def try_request(self, body: Mapping[str, Any]) -> str | None:
        """The response to a tiny request, or None if the server refuses it as invalid."""
        try:
            return next(self.completions([body], _FIRST_REPLY_TIMEOUT))[1]
        except ServerError as error:
            if error.status not in (400, 422):
                raise
            return None

    def completions(
        self, bodies: Sequence[Mapping[str, Any]], seconds: float = _REPLY_TIMEOUT
    ) -> Iterator[tuple[int, str]]:
        """Each request's index and response, in the order in which they finish."""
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
        deadline = time.monotonic() + _START_TIMEOUT
        while process.poll() is None:
            with suppress(OSError, HTTPException):
                if self._request("GET", "/health", None, _HEALTH_TIMEOUT)[0] == 200:
                    return
            if time.monotonic() > deadline:
                raise ServerError(f"was not ready on port {self.port} after {_START_TIMEOUT} s")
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
    """Start the server on a free port, log its output, and stop it however the block ends."""
    with socket.socket() as free:
        free.bind((_HOST, 0))
        port = free.getsockname()[1]
    redact, pool = redactor(words), ThreadPoolExecutor(_CONCURRENT_REQUESTS)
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
                copying.join(_STOP_TIMEOUT)
        except ServerError as error:
            end = log.read_text(encoding="utf-8").splitlines()[-_LOG_LINES:]
            fault = f"The server {error.what}. {redact(error.output)[:500]}".rstrip()
            raise LocosError("\n".join([fault, f"The end of {log}:", *end])) from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, so that the server is still stopped."""
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    try:
        for each in fatal:
            signal.signal(each, signal.default_int_handler)
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


# A server may cut, wrap or escape a secret, so any run of this many of its characters is hidden.
_RUN = 6
_WORD = re.compile(rf"[^\W_]+|[^\w\s]{{{_RUN},}}")
_NO_VALUE = re.compile(r"\{model\}|\{port\}|(?<!\S)--[a-z-]+(?![^\s=])")


def redactor(command: Sequence[str]) -> Callable[[str], str]:
    """Hides the command's values and the environment's in the server's output: they may be keys."""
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


def _copy(pipe: IO[bytes], log: IO[str], redact: Callable[[str], str]) -> None:
    with pipe:
        log.writelines(redact(line.decode(errors="replace")) for line in pipe)


def _stop(process: Popen[bytes]) -> None:
    """Stop the whole process group, since the server's workers hold the GPU."""
    # macOS raises PermissionError for a group of dead processes.
    gone = ProcessLookupError, PermissionError
    try:
        with suppress(*gone, TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_STOP_TIMEOUT)
    finally:
        with suppress(*gone):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class ReplyRequest(NamedTuple):
    trial: Trial
    rules: ReplyRules
    sampling: Sampling | None


class _LoggedToken(BaseModel, strict=True):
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
    pieces: tuple[_LoggedToken, ...] = _in_choice("logprobs", "content", default=())
    prompt_tokens: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    reply_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))


class _Reply(NamedTuple):
    tokens: Tokens
    # Whether these are the server's own token ids, and not our tokenisation of its text.
    is_exact: bool
    has_ended: bool


def as_text(encoder: Encoder, tokens: Tokens) -> str | None:
    """A text that a server will tokenise to exactly these tokens. It may add the BOS itself."""
    texts = (encoder.decode(tokens[start:], special=True) for start in (0, 1))
    return next((t for t in texts if tuple(encoder.tokenizer(t).input_ids) == tokens), None)


class Client:
    """Sends prompts as token ids, or as text if the server refuses ids (``transformers serve``)."""

    def __init__(self, server: Server, encoder: Encoder, vocabulary: int) -> None:
        self._server, self._encoder, self._vocabulary = server, encoder, vocabulary
        # One tiny request shows what kind of server it is.
        self._takes_ids = self._gives_ids = True
        first = server.try_request(self._body(self._tokens("a"), 1, None))
        self._takes_ids = first is not None
        self._gives_ids = bool(first and re.search(r'"token_ids":\s*\[', first))
        # A reply that comes as text lacks special tokens, which may include the end of thinking.
        closings = THINKING_MARKS.values()
        self._hides_marks = any(
            encoder.decode(tokens) != encoder.decode(tokens, special=True)
            for tokens in map(self._tokens, closings)
        )

    def can_answer(self, request: ReplyRequest) -> bool:
        if self._takes_ids:
            return True
        hidden = request.rules.encoder.thinks and self._hides_marks
        return not hidden and as_text(self._encoder, request.trial.tokens) is not None

    def next_words(self, prompts: Sequence[Tokens]) -> list[str]:
        """The text of the likeliest token after each prompt."""
        found = dict(self._replies(prompts, [1] * len(prompts), [None] * len(prompts)))
        return [self._encoder.decode(found[at].tokens) for at in range(len(prompts))]

    def answers(self, requests: Sequence[ReplyRequest]) -> Iterator[tuple[int, Answered]]:
        prompts = [each.trial.tokens for each in requests]
        samplings = [request_for(*each).sampling for each in requests]
        for at, reply in self._replies(prompts, list(map(_max_tokens, requests)), samplings):
            if answered := _answered(requests[at], reply):
                yield at, answered

    def _replies(
        self, prompts: Sequence[Tokens], limits: Sequence[int], samplings: Sequence[Sampling | None]
    ) -> Iterator[tuple[int, _Reply]]:
        for at, content in self._server.completions([*map(self._body, prompts, limits, samplings)]):
            yield at, self._validated(content, len(prompts[at]), limits[at])

    def _validated(self, content: str, length: int, limit: int) -> _Reply:
        """Parse a response, and raise unless it fits the request's prompt length and limit."""
        try:
            response = _Response.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or "body"
            raise ServerError(f"gave no completion ({field}: {fault['msg']})", content) from None
        ids = response.token_ids or tuple(piece.id for piece in response.pieces)
        written = len(ids) if response.reply_tokens is None else response.reply_tokens
        ended = response.finish_reason == "stop"
        if response.prompt_tokens != length:
            raise ServerError(f"read {response.prompt_tokens} tokens in a prompt of {length}")
        if not all(0 <= token < self._vocabulary for token in ids):
            raise ServerError(f"gave a token outside the vocabulary of {self._vocabulary}", content)
        if not ended and written < limit:
            raise ServerError(f"cut a reply at {written} of {limit} tokens. Raise its context size")
        miscounted = len(ids) > written or (response.token_ids is not None and len(ids) < written)
        if miscounted or not 0 < written <= limit or not (ended or ids or response.text):
            raise ServerError(f"did not give 1 to {limit} tokens and their count", content)
        if len(ids) == written:
            return _Reply(ids, True, ended)
        # llama.cpp lists only the last token of a split character, and no text for a special one.
        pieces = (p.token or self._encoder.decode([p.id], special=True) for p in response.pieces)
        return _Reply(self._tokens("".join(pieces) or response.text), False, ended)

    def _body(self, prompt: Tokens, limit: int, sampling: Sampling | None) -> dict[str, Any]:
        temperature, top_p, top_k, seed = 0.0, 1.0, 0, 0
        if sampling:
            temperature, top_p, top_k = sampling.temperature, sampling.top_p, sampling.top_k
            seed = sampling.seed % 2**31
        body: dict[str, Any] = {"max_tokens": limit, "seed": seed}
        body |= {"temperature": temperature, "top_p": top_p}
        if self._takes_ids:
            body |= {"return_token_ids": True, "skip_special_tokens": False}
            if not self._gives_ids:
                body["logprobs"] = 1  # llama.cpp lists its token ids only with these.
            # llama.cpp has more samplers by default, and applies the temperature last.
            body |= {"min_p": 0.0, "samplers": ["temperature", "top_k", "top_p"]}
            return {**body, "prompt": prompt, "top_k": top_k or -1}
        settings = json.dumps({"do_sample": bool(sampling), "top_k": top_k})
        return {**body, "prompt": as_text(self._encoder, prompt), "generation_config": settings}

    def _tokens(self, text: str) -> Tokens:
        return tuple(self._encoder.tokenizer(text, add_special_tokens=False).input_ids)


def _answered(request: ReplyRequest, reply: _Reply) -> Answered | None:
    """Apply our stop rules, which the server does not know, to its finished reply."""
    (trial, rules, _), tokens = request, reply.tokens
    # Our tokenisation may be longer than the server's, which has already applied the limit.
    if not (reply.is_exact or rules.encoder.thinks):
        rules = replace(rules, max_new_tokens=len(tokens) + 1)
    for count, ending in enumerate(map(StopTest(rules, trial), tokens), 1):
        if ending:
            return Answered(rules.text(trial, tokens[:count]), None, ending)
    if reply.is_exact:
        # The server stopped where our engine would go on. Leave this reply to the engine.
        return None
    fills_context = len(trial.tokens) + _max_tokens(request) == rules.encoder.limit
    cut = "context-limit" if fills_context else "limit"
    return Answered(rules.text(trial, tokens), None, "end" if reply.has_ended else cut)


def _max_tokens(request: ReplyRequest) -> int:
    most, context = request.rules.token_limit, request.rules.encoder.limit
    return min(most, context - len(request.trial.tokens)) if context else most
