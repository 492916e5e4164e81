"""The command as a shell meets it, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from locos import __version__

from support.commands import succeeds

COMMANDS = ("study", "detect", "ablate", "report", "cite", "explain", "export", "compress", "check")


def shell(*args, python=(), stdout=subprocess.PIPE, **variables):
    command = [sys.executable, *python, "-m", "locos", *map(str, args)]
    return subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    )


def test_the_version():
    assert succeeds("--version").stdout == f"locos {__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_listed_and_has_help(name):
    assert name in succeeds("--help").stdout
    assert "--json" in succeeds(name, "-h").stdout


@pytest.mark.parametrize("name", ["help", "export"])
def test_what_needs_no_model_imports_no_torch(name, tiny_run, tmp_path):
    export = "export", tiny_run, "--format", "csv", "-o", tmp_path / "heads.csv"
    done = shell(*(["study", "--help"] if name == "help" else export), python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "matplotlib"}


@pytest.mark.parametrize(("typed", "offered"), [("de", "detect"), ("ablate run --he", "--heads")])
def test_the_shell_completes_commands_and_options(typed, offered):
    words = {"COMP_WORDS": f"locos {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert offered in shell(_LOCOS_COMPLETE="complete_bash", **words).stdout.split()


def test_there_is_a_completion_script():
    assert "complete -o default" in shell(_LOCOS_COMPLETE="source_bash").stdout


def test_a_pipe_that_closes_early_is_no_error_to_print(tiny_run, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    export = "export", tiny_run, "--format", "csv", "-o", tmp_path / "heads.csv"
    done = shell(*export, stdout=writer, PYTHONUNBUFFERED="")
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")
    assert (tmp_path / "heads.csv").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_results_sent_to_a_full_disk_are_a_failure():
    with Path("/dev/full").open("w") as full:
        done = shell("--version", stdout=full, PYTHONUNBUFFERED="")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: The disk is full")
    assert len(done.stderr.splitlines()) == 1


def test_a_terminal_without_unicode_still_gets_the_result(tiny_run, tmp_path):
    export = "export", tiny_run, "--format", "csv", "-o", tmp_path / "головы.csv"
    done = shell(*export, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert "\\u0433" in done.stdout
