"""The faults that users of such tools have met, and what happens here instead."""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import locos
from locos._ablation import Mode
from locos._experiments.compression import cache_bytes
from locos._export.writing import FORMATS
from locos._model.attention.observing import Watch, observe
from locos._model.checks import verified
from locos._model.cost import windows
from locos._probes.haystack import place
from locos._settings import CompressSettings
from locos._trials.grading import is_correct

from support import commands, faults, oracle, tiny_trials
from support.commands import (
    ablation,
    detection,
    lines,
    manifest,
    on_rows,
    refused,
    results,
    succeeds,
    table,
    write_lines,
)
from support.tiny import BOS, CHATML, FAMILIES, tiny_model, tiny_tokenizer
from support.tiny_trials import assert_close, encode, rows

PROMPT = list(range(10, 30))


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def exported(run, *options):
    args = "export", run, "--format", "csv", "-o", run.parent / "heads.csv", "--json"
    return succeeds(*args, *options).json()["selected"]


@torch.no_grad()
def inside(model, layer):
    """A layer's values and its heads' outputs on the prompt, as [position, head, width]."""
    attention, seen = model.model.layers[layer].self_attn, {}
    with (
        attention.v_proj.register_forward_hook(lambda *call: seen.update(values=call[2])),
        attention.o_proj.register_forward_pre_hook(lambda _, args: seen.update(heads=args[0])),
    ):
        oracle.logits(model, PROMPT)
    return (seen[name].view(len(PROMPT), -1, attention.head_dim) for name in ("values", "heads"))


def peak_bytes(job):
    """The most that torch's allocator held at once, inside its kernels too."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def test_when_no_trial_passes_there_are_samples_and_advice_but_no_scores(tiny_folder, tmp_path):
    run = tmp_path / "run"
    result = commands.locos("detect", tiny_folder, "-o", run, "--trials", 3)
    assert (result.status, result.stdout) == (1, "")
    assert "0 of 3 passed" in result.stderr
    assert "--forced" in result.stderr
    trials = lines(run / "trials.jsonl")
    assert [trial["passed"] for trial in trials] == [False] * 3
    assert all(f"expected {t['answer']!r}, got" in result.stderr and t["reason"] for t in trials)
    assert not (run / "scores").exists()
    assert "no scores" in refused(*ablation(run))


def test_each_mode_is_named_in_the_results_and_has_its_own_effect(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", rows())
    succeeds(*on_rows(tiny_folder, run, probes, "--max-new-tokens", 1))
    for mode in get_args(Mode):
        succeeds(*ablation(run, "--heads", "locos", "--mode", mode))
    effects = {
        row["mode"]: row["value"]
        for row in table(run / "ablation.csv")
        if (row["task"], row["heads"], row["metric"]) == ("probes", "locos", "gold_logprob")
    }
    assert set(effects) == {"query-mean", "query-zero", "output-mean", "output-zero"}
    assert len(set(effects.values())) == 4


def test_query_zero_gives_the_mean_of_the_visible_values_and_output_zero_gives_0():
    model = tiny_model()
    with locos.ablated(model, ["1-3"], "query-zero"):
        values, heads = inside(model, 1)
    visible = torch.arange(1, len(PROMPT) + 1)[:, None]
    torch.testing.assert_close(heads[:, 3], values[:, 1].cumsum(0) / visible)
    with locos.ablated(model, ["1-3"], "output-zero"):
        _, heads = inside(model, 1)
    assert not heads[:, 3].any()


def test_a_ranking_says_how_far_its_trials_support_it(tiny_folder, tiny_original, tmp_path):
    few = succeeds(*detection(tiny_folder, tmp_path / "run", "--trials", 5))
    assert "Too few trials to support a ranking: 5 passed" in few.stdout
    assert re.search(r"split halves share \d+% of the top 3", few.stdout)
    assert "Too few" not in str(manifest(tiny_original)["detection"]["warnings"])
    for row in table(tiny_original / "scores" / "locos.csv"):
        assert float(row["ci_low"]) < float(row["score"]) < float(row["ci_high"])


@pytest.mark.parametrize(
    ("evidence", "remedy"), [("Nobody came.", "[Cc]opy|[Qq]uote"), ("Maya", "offsets")]
)
def test_evidence_that_is_absent_or_repeated_is_refused(evidence, remedy, tiny_folder, tmp_path):
    probes = write_lines(tmp_path / "mine.jsonl", [rows()[1], rows()[0] | {"evidence": evidence}])
    message = refused(*on_rows(tiny_folder, tmp_path / "run", probes))
    assert "mine.jsonl, row 2" in message
    assert re.search(remedy, message)


def test_ablation_takes_a_head_file_of_any_known_format(tiny_run, tmp_path):
    files = [tmp_path / name for name in FORMATS]
    for file in files:
        succeeds("export", tiny_run, "--format", file.name, "-o", file)
    heads = ",".join(["locos", *map(str, files)])
    succeeds(*ablation(tiny_run, "--heads", heads, "--k", "0,1,12", "--trials", 1))
    gold = {
        (Path(row["heads"]).name, int(row["k"])): float(row["value"])
        for row in table(tiny_run / "ablation.csv")
        if (row["task"], row["metric"]) == ("probes", "gold_logprob")
    }
    for name in FORMATS:
        assert gold[name, 0] == gold["none", 0]
        assert gold[name, 12] == gold["locos", 12] != pytest.approx(gold["none", 0], abs=1e-3)
    # The other formats rank KV heads, or each layer's heads apart.
    for name in set(FORMATS) - {"duoattention", "kvpress", "compresskv"}:
        assert gold[name, 1] == gold["locos", 1] != gold["none", 0]


def test_the_same_command_in_a_new_process_gives_the_same_bytes(
    tiny_folder, tiny_original, tmp_path
):
    args = map(str, detection(tiny_folder, tmp_path / "run"))
    variables = os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run([sys.executable, "-m", "locos", *args], check=True, env=variables)
    assert results(tmp_path / "run") == results(tiny_original)


def test_a_run_records_what_its_ranking_depends_on(tmp_path, monkeypatch):
    commit, cached = "1" * 40, tmp_path / "models--some--model"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit)
    saved(tiny_model(), cached / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    succeeds(*detection("some/model", tmp_path / "run", "--seed", 5, "--trials", 1))
    stored = manifest(tmp_path / "run")
    assert (stored["format_version"], stored["seed"], stored["settings"]["trials"]) == (1, 5, 1)
    assert (stored["model"]["name"], stored["model"]["revision"]) == ("some/model", commit)
    for digest in (stored["model"]["template_hash"], stored["data_hash"]):
        assert re.fullmatch("[0-9a-f]{16,}", digest)
    libraries = {module.__name__: module.__version__ for module in (locos, torch, transformers)}
    assert libraries.items() <= stored["versions"].items()


def test_the_stored_prompts_and_spans_are_those_that_were_scored(
    tiny_folder, tiny_original, tmp_path
):
    trials, tokenizer = lines(tiny_original / "trials.jsonl"), tiny_tokenizer()
    again = [{name: trials[0][name] for name in ("prompt", "answer", "evidence")}]
    scores = tiny_trials.expected(tiny_model(), tokenizer, again, exact=False)
    stored = load_file(tiny_original / "scores" / "locos.safetensors")["scores"]
    assert_close({"locos": stored[0]}, scores)
    succeeds(*detection(tiny_folder, tmp_path / "run", "--seed", 1))
    others = lines(tmp_path / "run" / "trials.jsonl")
    assert not {trial["prompt"] for trial in trials} & {trial["prompt"] for trial in others}


def test_a_dry_run_foretells_the_job_and_writes_nothing(tiny_folder, tiny_original, tmp_path):
    args = detection(tiny_folder, tmp_path / "run", "--dry-run")
    text, plan = succeeds(*args).stdout, succeeds(*args, "--json").json()
    assert all(word in text for word in ("trials", "tokens", "Memory", "Estimated time"))
    tokens = sum(trial["prompt_tokens"] for trial in lines(tiny_original / "trials.jsonl"))
    (stage,) = plan["stages"]
    assert (stage["trials"], stage["prompt_tokens"]) == (12, tokens)
    assert stage["seconds"] > 0
    assert plan["weight_bytes"] == sum(weight.nbytes for weight in tiny_model().parameters())
    assert not (tmp_path / "run").exists()


def test_a_terminal_gets_a_live_bar(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(commands.Stream, "isatty", lambda _: True)
    monkeypatch.setenv("TERM", "xterm")
    drawn = succeeds(*detection(tiny_folder, tmp_path / "run")).stderr
    assert re.search(r"Detecting.* 0/12.*\r.*12/12", drawn, re.DOTALL)


def test_a_killed_run_resumes_to_the_same_scores(tiny_folder, tiny_original, tmp_path):
    run = tmp_path / "run"
    args = detection(tiny_folder, run)
    assert faults.struck(args, run, 100, faults.kill).status == -signal.SIGKILL
    assert "unfinished" in refused("report", run)
    succeeds(*args)
    assert results(run) == results(tiny_original)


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


@pytest.mark.parametrize(("tokens", "saving"), [(1024, 0.3125), (300, 0)])
def test_half_the_heads_is_not_half_the_cache(tokens, saving):
    half, settings = {locos.Head(layer, 0) for layer in range(3)}, CompressSettings()
    assert (settings.sink, settings.recent) == (128, 256)
    with verified(tiny_model()) as engine:
        kept = cache_bytes(engine.anatomy, windows(engine), half, tokens, settings)
    layers, kv_heads, key_and_value = 3, 2, 2 * 16 * 4
    assert 1 - kept / (layers * kv_heads * key_and_value * tokens) == saving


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


@pytest.mark.parametrize("family", FAMILIES)
def test_tapped_attention_equals_the_models_own(family):
    model, tapped = tiny_model(family), []
    with verified(model) as engine:
        store = engine.store()
        (root,) = store.prefill([tuple(PROMPT[:-1])])
        watch = Watch(root, PROMPT[-1:], [0], lambda rows: tapped.append(rows.alpha[:, 0]))
        observe(engine, store, [watch], [])
    with torch.no_grad():
        own = [weights[0, :, -1] for _, weights in oracle.attend(model, PROMPT)[1].values()]
    torch.testing.assert_close(torch.cat(tapped), torch.cat(own), atol=1e-5, rtol=0)


def test_scores_of_a_bfloat16_model_have_more_than_its_precision():
    model = tiny_model().bfloat16()
    (scores,) = tiny_trials.detect(model, tiny_tokenizer(), rows()[3:], ["locos"]).values()
    assert len(set(scores)) == len(scores)
    assert (torch.tensor(scores).bfloat16().double().numpy() != scores).all()


def test_a_cut_inside_a_tie_takes_the_earlier_heads_and_warns(tiny_run):
    # A random model copies nothing.
    assert {row["score"] for row in table(tiny_run / "scores" / "wu.csv")} == {"0.0"}
    args = "--format", "csv", "-o", tiny_run.parent / "heads.csv", "--json", "--k", 2
    tied = succeeds("export", tiny_run, *args, "--detector", "wu")
    assert tied.json()["selected"] == ["0-0", "0-1"]
    assert "Warning: The cut at k = 2 falls inside a tie" in tied.stderr
    assert not succeeds("export", tiny_run, *args).stderr


@pytest.mark.parametrize(
    "template", [None, CHATML, "{{ bos_token }}" + CHATML], ids=["none", "plain", "with BOS"]
)
def test_a_prompt_has_one_bos_and_its_span_decodes_to_the_needle(template):
    tokenizer, row = tiny_tokenizer(template, bos=True), rows()[0]
    (trial,) = encode(tokenizer, [row])
    text = tokenizer.decode(trial.tokens)
    assert (text.find(BOS), text.count(BOS)) == (0, 1)
    assert tokenizer.decode([trial.tokens[at] for at in trial.needle]).strip() == row["evidence"]


@pytest.mark.parametrize("depth", [0, 0.25, 0.6, 1])
def test_a_needle_lies_at_the_depth_asked_for(depth):
    text, ((start, end),) = place(["It rained."] * 100, ["Yuki has it."], [depth])
    assert text[start:end] == "Yuki has it."
    assert text[:start].count("It rained.") == 100 * depth


@pytest.mark.parametrize(
    ("output", "right"), [("It was Yuki.", True), ("Yukiko", False), ("Omar, Yuki, Maya", False)]
)
def test_the_grader_judges_the_answer_and_not_the_wording(output, right):
    assert is_correct(output, ["Yuki"], rivals=["Omar", "Maya"]) == right


def test_exact_contributions_add_up_to_the_attention_blocks_share_of_the_logit():
    model, target, parts, written, final = tiny_model("qwen3"), 40, [], [], []
    with verified(model) as engine:
        store = engine.store()
        (root,) = store.prefill([tuple(PROMPT[:-1])])
        watch = Watch(root, PROMPT[-1:], [target], lambda r: parts.append(r.phi("exact").sum()))
        observe(engine, store, [watch], ["exact"])
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda *call: written.append(call[2][0][0, -1]))
    norm = model.model.norm
    norm.register_forward_pre_hook(lambda _, args: final.append(args[0][0, -1]))
    with torch.no_grad():
        oracle.logits(model, PROMPT)
        size = (final[0].square().mean() + norm.variance_epsilon).sqrt()
        share = (sum(written) / size * norm.weight) @ model.lm_head.weight[target]
    assert float(sum(parts)) == pytest.approx(float(share), rel=1e-4)


def test_peak_memory_grows_linearly_from_2k_to_20k_tokens():
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(head_dim=8, max_position_embeddings=32_768, **small)
    tokenizer, peaks = tiny_tokenizer(), {}
    for tokens in (2_000, 20_000):
        row = {"prompt": "Omar came." + " the" * tokens, "answer": "Omar", "evidence": "Omar came."}
        assert tokens < len(encode(tokenizer, [row])[0].tokens) < tokens + 10
        peaks[tokens] = peak_bytes(lambda row=row: tiny_trials.detect(model, tokenizer, [row]))
    assert peaks[2_000] < peaks[20_000] < 12 * peaks[2_000]
    # Not even a mask of one byte for each pair of tokens.
    assert peaks[20_000] < 20_000**2

    # The measure does see a full attention matrix.
    with torch.no_grad(), oracle.eager(model):
        assert peak_bytes(lambda: model.model(torch.full((1, 2_000), 9))) > 2 * 4 * 2_000**2


@pytest.mark.parametrize("mode", get_args(Mode))
def test_ablating_a_head_leaves_its_neighbours_alone_and_no_hook_behind(mode):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    config = model.config
    assert config.head_dim != config.hidden_size // config.num_attention_heads
    _, before = inside(model, 1)
    ablated = locos.ablated(model, ["1-2"], mode, tokenizer=tokenizer, calibration=["It rained."])
    with pytest.raises(ZeroDivisionError), ablated:
        _, during = inside(model, 1)
        raise ZeroDivisionError
    assert (during != before).any(-1).any(0).tolist() == [False, False, True, False]
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    assert torch.equal(list(inside(model, 1))[1], before)
