"""Running the command in a forked process, and striking it at a chosen moment.

A moment is the end of a module's forward call, or a step in writing a file of the run. They are
counted, never timed, so a strike lands in the same place on every machine.
"""

import errno
import gc
import multiprocessing
import os
import resource
import signal
import socket
import sys
from contextlib import contextmanager
from unittest import mock

import torch

from support.commands import Result, locos

COMPUTING, WRITING = "computing", "writing"
_FORK = multiprocessing.get_context("fork")
_PATIENCE = 300


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def limit_files_to(size):
    """From the strike on, the system itself cuts a write short at this many bytes."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def moments(args, run):
    """Run a command unbroken. Gives the kinds of its moments, from when the run folder exists."""
    result, kinds = _finish(*_start(args, run, None, None))
    assert result.status == 0, result.stderr
    return kinds


def struck(args, run, moment, strike):
    """The command's result. If a signal ended it, the status is the signal's negative."""
    return _finish(*_start(args, run, moment, strike))[0]


@contextmanager
def paused(args, run, moment):
    """Hold a command at a moment for the length of the block. It must then succeed."""
    reached, released = _FORK.Event(), _FORK.Event()
    started = _start(args, run, moment, lambda: (reached.set(), released.wait(_PATIENCE)))
    try:
        assert reached.wait(_PATIENCE)
        yield
    finally:
        released.set()
        result, _ = _finish(*started)
    assert result.status == 0, result.stderr


def as_torchrun(args, run, processes):
    """Each process's result. They are forked with torchrun's variables, which is quicker."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    shared |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    started = []
    for rank in map(str, range(processes)):
        with mock.patch.dict(
            os.environ, shared, TORCHELASTIC_RUN_ID="", RANK=rank, LOCAL_RANK=rank
        ):
            started.append(_start(args, run, None, None))
    return [_finish(*each)[0] for each in started]


def _start(args, run, moment, strike):
    reader, writer = _FORK.Pipe(duplex=False)
    process = _FORK.Process(target=_child, args=(args, run, moment, strike, writer))
    process.start()
    writer.close()
    return process, reader


def _finish(process, reader):
    try:
        assert reader.poll(_PATIENCE), "The command hangs."
        return reader.recv()
    except EOFError:
        process.join()
        return Result(process.exitcode, "", ""), []
    finally:
        process.kill()
        process.join()
        reader.close()


def _child(args, run, moment, strike, writer):
    gc.freeze()  # A collection would copy every page that the parent shares.
    kinds, fsync = [], os.fsync

    def reach(kind):
        kinds.append(kind)
        if len(kinds) - 1 == moment:
            strike()

    def audit(event, details):
        opens = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or event == "os.rename") and str(details[0]).startswith(str(run)):
            reach(WRITING)

    def forward(*_):
        # Until then the model is only being checked.
        if (run / "work").exists():
            reach(COMPUTING)

    os.fsync = lambda file: (reach(WRITING), fsync(file))
    sys.addaudithook(audit)
    torch.nn.modules.module.register_module_forward_hook(forward)
    writer.send((locos(*args), kinds))
