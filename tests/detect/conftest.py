import pytest

from support.tiny import family_model, tiny_tokenizer

__all__ = ["family_model"]


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()
