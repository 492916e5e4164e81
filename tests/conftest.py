import os

import pytest

# Tiny models are fastest on one thread. Set before torch is imported, and for subprocesses too.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved random Llama of 3 layers x 4 heads (2 KV), with its tokenizer. Leave it unchanged."""
    from support.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")
