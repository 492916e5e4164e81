"""A run knows its model by all that it computes with, and by nothing else."""

import json
import shutil

import pytest

from locos._model.loading import Source, describe

from support import commands
from support.tiny import tiny_model


def edit(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def settings(family, **overrides):
    return describe(tiny_model(family, **overrides), Source("."))["config"]


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("granite", "attention_multiplier", 0.3),
        ("gemma2", "final_logit_softcapping", 5.0),
        ("gemma3-wrapper", "query_pre_attn_scalar", 12),
        ("gpt-neox", "use_parallel_residual", False),
        ("mixtral", "num_experts_per_tok", 1),
        # Its class does not declare this one, but the code that makes masks reads it.
        ("llama", "is_causal", False),
    ],
)
def test_a_setting_that_changes_the_computation_is_recorded(family, name, value):
    assert settings(family)[name] != settings(family, **{name: value})[name] == value


def test_another_config_is_refused_by_name(tiny_folder, tiny_run, tmp_path):
    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    edit(moved / "config.json", lambda config: config | {"rms_norm_eps": 0.1})
    message = commands.refused(*commands.detection(moved, tiny_run))
    assert "rms_norm_eps: the run has 1e-06, this command 0.1" in message


def test_what_changes_nothing_is_no_other_model(tiny_folder, tiny_run, tmp_path):
    def as_in_another_release(manifest):
        del manifest["model"]["config"]["mlp_bias"]
        manifest["model"]["config"]["since_removed"] = 1
        return manifest

    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    inert = {"note": "mine", "use_cache": False, "attention_dropout": 0.1, "initializer_range": 1.0}
    edit(moved / "config.json", lambda config: config | inert | {"transformers_version": "5.0"})
    edit(tiny_run / "run.json", as_in_another_release)
    commands.succeeds(*commands.detection(moved, tiny_run))
