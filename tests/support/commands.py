"""Running the command inside the test's process, where torch is already imported."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from locos._cli.main import main


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def locos(*args):
    """Arguments may be paths or numbers."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    argv = mock.patch("sys.argv", ["locos", *map(str, args)])
    with argv, redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Result(status, stdout.getvalue(), stderr.getvalue())


def succeeds(*args):
    """Run a command that must succeed. If it does not, its traceback is shown."""
    result = locos(*args, "--debug")
    assert result.status == 0, result.stderr
    return result


def refused(*args):
    """Run a command whose input is wrong, and return its message."""
    result = locos(*args)
    assert result.status == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout
    return result.stderr
