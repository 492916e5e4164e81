"""The public calls and the command still give the results that record.py stored."""

import json

import pytest
from frozen.cases import CASES, prepare, result_of
from frozen.comparing import EXPECTED, differences


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("frozen"))


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_the_stored_one(name, folder):
    expected = json.loads((EXPECTED / f"{name}.json").read_bytes())
    found = [*differences(result_of(name, folder), expected)]
    assert not found, "\n".join(found[:20])
