"""The user's server: a group of processes that we start, talk to on loopback, and always stop."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from locos._errors import InputError, LocosError

_HOST = "127.0.0.1"
# Enough to fill a GPU's batch, and fewer than a process may have files open.
_AT_ONCE = 200
# In seconds. A large model is loaded and compiled for many minutes.
_TO_START, _TO_GREET, _TO_REPLY, _TO_STOP = 3600, 30, 3600, 20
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
        raise InputError(f"--serve: there is no program {words[0]}. No shell reads this command.")
    return words


@dataclass(frozen=True)
class Server:
    # Servers name a model by the path that they were given.
    model: str
    port: int
    log: Path
    pool: ThreadPoolExecutor

    def accepts(self, body: Mapping[str, Any]) -> bool:
        return self._post(body)[0] == 200

    def completions(self, bodies: Sequence[Mapping[str, Any]]) -> Iterator[tuple[int, Any]]:
        """Each body's index and response, as they come."""
        done = SimpleQueue[Future[tuple[int, bytes]]]()
        indices = {self.pool.submit(self._post, body): at for at, body in enumerate(bodies)}
        for future in indices:
            future.add_done_callback(done.put)
        while indices:
            try:
                future = done.get(timeout=_TO_REPLY)
            except Empty:
                raise self.failure(f"finished no reply in {_TO_REPLY} s") from None
            status, content = future.result()
            if status != 200:
                raise self.failure(f"answered {status}: {content.decode(errors='replace')[:500]}")
            yield indices.pop(future), json.loads(content)

    def wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _TO_START
        while process.poll() is None:
            with suppress(OSError, HTTPException):
                if self._request("GET", "/health", None, _TO_GREET)[0] == 200:
                    return
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready on port {self.port} after {_TO_START} s")
            time.sleep(0.1)
        raise self.failure(f"ended with status {process.returncode} before it was ready")

    def failure(self, what: str) -> LocosError:
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
        return LocosError("\n".join([f"The server {what}.", f"The end of {self.log}:", *lines]))

    def _post(self, body: Mapping[str, Any]) -> tuple[int, bytes]:
        try:
            return self._request("POST", "/v1/completions", {"model": self.model, **body}, None)
        except (OSError, HTTPException) as error:
            raise self.failure(f"stopped answering ({error})") from error

    def _request(self, verb: str, path: str, body: Any, timeout: int | None) -> tuple[int, bytes]:
        # Unlike urllib, http.client takes no proxy from the environment and follows no redirect.
        with closing(HTTPConnection(_HOST, self.port, timeout=timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request(verb, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def running(words: Sequence[str], model: Path, log: Path) -> Iterator[Server]:
    with socket.socket() as free:
        free.bind((_HOST, 0))
        port = free.getsockname()[1]
    words = [word.replace("{port}", str(port)).replace("{model}", str(model)) for word in words]
    with log.open("wb") as output, ThreadPoolExecutor(_AT_ONCE) as pool:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            server = Server(str(model), port, log, pool)
            server.wait_until_ready(process)
            yield server
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            _stop(process)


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


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The whole group, since it is a server's workers that hold the GPU."""
    # macOS answers with the second error for a group of dead processes.
    gone = ProcessLookupError, PermissionError
    try:
        with suppress(*gone, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_TO_STOP)
    finally:
        with suppress(*gone):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
