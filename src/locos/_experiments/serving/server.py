"""The user's server: a group of processes that we start, talk to on loopback, and always stop."""

import json
import os
import shlex
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from threading import Thread
from typing import IO, Any

from locos._errors import InputError, LocosError
from locos._secrets import redactor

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
