"""Which heads an export selects."""

import json

import numpy as np

from support.commands import (
    on_rows,
    refused,
    succeeds,
    table,
    write_lines,
)
from support.tiny import tiny_model, tiny_tokenizer
from support.tiny_trials import rows


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def exported(run, *options):
    args = "export", run, "--format", "csv", "-o", run.parent / "heads.csv", "--json"
    return succeeds(*args, *options).json()["selected"]


def test_heads_are_selected_by_k_fraction_or_interval_and_never_by_a_threshold(tiny_run):
    # Wu's threshold of 0.1 would take 0-0 alone.
    scores = [(0.5, -0.1), (0.05, 0.01), (0.02, 0.01), *((-n / 10, -2) for n in range(1, 10))]
    cells = [f"{i // 4},{i % 4},{score},{low},1" for i, (score, low) in enumerate(scores)]
    (tiny_run / "scores/locos.csv").write_text(
        "\n".join(["layer,head,score,ci_low,ci_high", *cells])
    )
    assert exported(tiny_run, "--k", 4) == ["0-0", "0-1", "0-2", "0-3"]
    assert exported(tiny_run, "--fraction", 0.25) == ["0-0", "0-1", "0-2"]
    assert exported(tiny_run, "--significant") == ["0-1", "0-2"]
    assert len(exported(tiny_run)) == 12


def test_a_kv_export_has_a_column_a_kv_head_and_names_its_reducer(tmp_path):
    model, run = saved(tiny_model(num_attention_heads=8), tmp_path / "model"), tmp_path / "run"
    succeeds(*on_rows(model, run, write_lines(tmp_path / "probes.jsonl", rows())))
    scores = np.array([float(row["score"]) for row in table(run / "scores" / "locos.csv")])
    for reducer in ("max", "mean"):
        out = tmp_path / reducer
        succeeds("export", run, "--format", "duoattention", "--reducer", reducer, "-o", out)
        pattern = np.loadtxt(out / "full_attention_heads.tsv")
        wanted = getattr(scores.reshape(3, 2, 4), reducer)(-1)
        assert pattern.shape == (3, 2)
        assert pattern.argsort(None).tolist() == wanted.argsort(None).tolist()
        assert reducer in json.loads((out / "config.json").read_text()).values()


def test_a_cut_inside_a_tie_takes_the_earlier_heads_and_warns(tiny_run):
    # A random model copies nothing.
    assert {row["score"] for row in table(tiny_run / "scores" / "wu.csv")} == {"0.0"}
    args = "--format", "csv", "-o", tiny_run.parent / "heads.csv", "--json", "--k", 2
    assert "No head has a wu score" in refused("export", tiny_run, *args, "--detector", "wu")
    (file := tiny_run / "scores/wu.csv").write_text(file.read_text().replace("0.0", "0.5"))
    tied = succeeds("export", tiny_run, *args, "--detector", "wu")
    assert tied.json()["selected"] == ["0-0", "0-1"]
    assert "Warning: The cut at k = 2 falls inside a tie" in tied.stderr
    assert not succeeds("export", tiny_run, *args).stderr
