"""Running the command inside the test's process, where torch is already imported."""

import csv
import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from locos._cli.main import main


class Stream(io.StringIO):
    """A pipe, unless a test patches isatty."""


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def locos(*args):
    """Arguments may be paths or numbers."""
    stdout, stderr, status = Stream(), Stream(), 0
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


def detection(model, run, *more):
    """The arguments of a quick detection. An option in ``more`` overrides its namesake."""
    quick = "--forced", "--trials", 12, "--lengths", 400, "--max-new-tokens", 2, "--device", "cpu"
    return "detect", model, "-o", run, *quick, *more


def ablation(run, *more):
    quick = "--heads", "locos,random", "--k", 2, "--draws", 1, "--trials", 4, "--device", "cpu"
    return "ablate", run, *quick, "--mode", "output-zero", *more


def on_rows(model, run, probes, *more):
    """The arguments of a forced detection on all the rows of a file."""
    every_row = "--holdout", 0, "--trials", 1000
    return "detect", model, "-o", run, "--probes", probes, "--forced", *every_row, *more


def computed(result, stage):
    """How many trials a command's progress lines count in a stage, such as "Detecting"."""
    lines = re.findall(rf"^{stage}.*: (\d+)/(\d+) ", result.stderr, re.MULTILINE)
    return sum(int(done) for done, total in lines if done == total)


def results(run):
    """By name, the bytes of every file in a folder but its lock and its store of work."""
    files = {file.relative_to(run).as_posix(): file for file in run.rglob("*") if file.is_file()}
    kept = (name for name in sorted(files) if not name.startswith(("work/", ".lock")))
    return {name: files[name].read_bytes() for name in kept}


def manifest(run):
    return json.loads((run / "run.json").read_bytes())


def table(file):
    with file.open(newline="", encoding="utf-8") as text:
        return list(csv.DictReader(text))


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
