import os
import shutil

import pytest

# Tiny models are fastest on one thread. Set before torch is imported, and for subprocesses too.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# Some tests fork, which the tokenizers' threads would not survive.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved random Llama of 3 layers x 4 heads (2 KV), with its tokenizer. Leave it unchanged."""
    from support.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_original(tiny_folder, tmp_path_factory):
    """The run that ``support.commands.detection`` makes of the tiny model. Leave it unchanged."""
    from support.commands import detection, succeeds

    run = tmp_path_factory.mktemp("runs") / "run"
    succeeds(*detection(tiny_folder, run))
    return run


@pytest.fixture
def tiny_run(tiny_original, tmp_path):
    """A copy of that run, for one test to change."""
    return shutil.copytree(tiny_original, tmp_path / "run")
