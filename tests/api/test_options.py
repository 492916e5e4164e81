"""An option is declared once, and reaches both the command and Python."""

import inspect
import subprocess
import sys

import pytest

import locos
from locos._options import DetectSettings

from support.tiny import shared_model, tiny_tokenizer
from support.tiny_trials import rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# As if the field had been written in the model, before anything reads it.
NEW_OPTION = """
import inspect
from typing import Annotated
from locos import _options

class Grown(_options.CompressSettings):
    width: Annotated[int, _options.Option("Compression", "Width of a key.")] = 16

_options.CompressSettings = Grown
import locos
from locos._cli.main import app

assert "width" in inspect.signature(locos.compress).parameters
assert "width: Width of a key. Default: 16." in locos.compress.__doc__
app(["compress", "--help"])
"""


def test_a_new_field_is_a_flag_and_a_keyword():
    shown = subprocess.check_output([sys.executable, "-c", NEW_OPTION], text=True)
    assert "Width of a key." in shown


@pytest.mark.parametrize("name", ["detect", "evaluate", "compress", "cite", "explain"])
def test_help_explains_the_keywords_and_others_are_refused(name):
    function = getattr(locos, name)
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY} - {"progress"}
    assert not [key for key in keywords - {"controls"} if key not in function.__doc__]
    required = [None for each in parameters if each.default is each.empty]
    with pytest.raises(TypeError, match="colour"):
        function(*required, colour="red")


def test_a_run_in_memory_reads_fields_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    renamed = [{"gold" if k == "answer" else k: v for k, v in row.items()} for row in rows()]
    both, options = (shared_model(), tiny_tokenizer()), {"fields": {"answer": "gold"}}
    scores = locos.detect(*both, renamed, forced=True, **options)
    found = locos.evaluate(*both, scores, renamed, 1, "output-zero", max_new_tokens=1, **options)
    assert found.overlap == scores.trials == len(renamed)
    assert not list(tmp_path.iterdir())


def test_each_of_several_probe_sets_may_have_a_comma_in_its_path(tmp_path):
    (folder := tmp_path / "data, 2024").mkdir()
    sets = f"nolima={folder}", "builtin", f"niah={folder}"
    settings = DetectSettings.of(probes=",".join(sets))
    assert (settings.probes, *settings.also) == sets
