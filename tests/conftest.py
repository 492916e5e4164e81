import gc
import os
import shutil
import sys

import pytest

# Tiny models are fastest on one thread. Set before torch is imported, and for subprocesses too.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# Some tests fork, which the tokenizers' threads would not survive.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lasts to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def independence():
    """No test's random weights follow from the tests before it, and none spoils a shared model."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    yield
    if tiny := sys.modules.get("support.tiny"):
        assert not tiny.discard_changed_models(), "This test changed a model that others share."


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved random Llama of 3 layers x 4 heads (2 KV), with its tokenizer. Leave it unchanged."""
    from support.tiny import save_tiny, verified_once

    folder = save_tiny(tmp_path_factory.mktemp("models") / "tiny")
    with verified_once(folder):
        yield folder


@pytest.fixture(scope="session")
def tiny_original(tiny_folder, tmp_path_factory):
    """The run that ``support.commands.detection`` makes of the tiny model. Leave it unchanged."""
    from support.commands import detection, succeeds

    run = tmp_path_factory.mktemp("runs") / "run"
    succeeds(*detection(tiny_folder, run))
    return run


@pytest.fixture
def few_steps(monkeypatch):
    """A short fit of locos-circuit, for tests that do not need a good one."""
    monkeypatch.setattr("locos._detect.mask_learning.STEPS", 6)


@pytest.fixture
def tiny_run(tiny_original, tmp_path):
    """A copy of that run, for one test to change."""
    return shutil.copytree(tiny_original, tmp_path / "run")
