"""Uses of the public calls and the command. Each returns what must not change.

They run in the folder that ``prepare`` fills. Random models give numbers; the planted ones give
replies and rankings, which do not hang on rounding.
"""

import hashlib
import inspect
import json
import re
import shutil
import sys
import warnings
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from frozen.comparing import plain
from safetensors.torch import load_file, save_file

import locos

from support.commands import lines, manifest, succeeds, table, write_lines
from support.planted import backed_up_model, planted_rows, planted_tokenizer
from support.tiny import save_tiny, shared_model, tiny_tokenizer

# Full attention, sliding windows, and linear attention between full layers.
FAMILIES = "llama", "gemma3", "qwen3.5"
MODES = "query-mean", "query-zero", "output-mean", "output-zero"
SCOPES = "all", "decode"
DETECTORS = [
    *("locos", "locos-exact", "locos-lens", "locos-total", "dla", "needle-phi", "answer-phi"),
    *("attention", "wu", "wu-strict", "contrastive", "window", "headkv-r2", "srh", "qr"),
    *("patching", "atp", "locos-joint", *(f"locos-joint-{mode}" for mode in MODES[1:])),
]
HEADS = ["0-1", "2-2", "0-2", "2-0"]
FILLER = "The road ran along the river, and the morning was cold. "
FAR, NEAR = "It was Maya Maya Maya who came.", "Then Omar Omar Omar left."
CONTEXT = f"{FILLER}{FAR} {FILLER * 2}{NEAR}"
ROWS = [
    {"context": CONTEXT, "question": "Who came?", "answer": "Maya Maya", "evidence": FAR},
    {"context": CONTEXT, "question": "Who left?", "answer": "Omar Omar", "evidence": NEAR},
    {"context": FILLER * 2 + NEAR, "question": "And?", "answer": "Omar", "evidence": NEAR},
    {"prompt": f"{FILLER}{NEAR} The cold road with", "answer": "Omar", "evidence": NEAR},
]
PASSAGES = [FILLER + FAR, "Yuki keeps the key to the shed. The road was closed.", NEAR]
QUESTION, ANSWER = "Who can open the shed?", "Yuki has the key. Omar left early."
NEEDLES = Path(__file__).parents[1] / "run/format-1/inputs/needles.json"
CPU = "--device", "cpu"
SMALL_CACHE = {"sink": 2, "recent": 8, "trials": 2, "calibration_trials": 2, "long_reply": 3}
CASES = {}


def prepare(folder):
    save_tiny(folder / "llama")
    backed_up_model().save_pretrained(folder / "planted")
    planted_tokenizer().save_pretrained(folder / "planted")
    write_lines(folder / "rows.jsonl", ROWS)
    write_lines(folder / "ask.jsonl", planted_rows("ask", 16))
    write_lines(folder / "task.jsonl", planted_rows("ask", 4, seed=1))
    shutil.copy(NEEDLES, folder / "needles.json")
    (folder / "frozen_grading.py").write_text("def grade(reply, row):\n    return 'r' in reply\n")
    return folder


def result_of(name, folder):
    with chdir(folder), warnings.catch_warnings(), mock.patch("sys.path", [*sys.path]):
        warnings.simplefilter("ignore")
        return plain(CASES[name]())


def case(function):
    CASES[function.__name__] = function
    return function


def for_each_family(function):
    def on(family):
        return function(shared_model(family), tiny_tokenizer())

    CASES.update({f"{function.__name__}-{family}": partial(on, family) for family in FAMILIES})


def flags(options):
    return [
        word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)
    ]


def numbers(file):
    """A CSV file's rows, with their numbers read."""

    def read(text):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
        return text

    return [{name: read(text) for name, text in row.items()} for row in table(file)]


def digest(texts):
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def contents(run):
    """The names of a run's files, its journal's keys, and its results."""
    run = Path(run)
    names = sorted(file.relative_to(run).as_posix() for file in run.rglob("*") if file.is_file())
    keys = sorted({key for line in lines(run / "work/journal.jsonl") for key in line})
    found = {
        "files": [name for name in names if not name.startswith(("work/", "."))],
        "journal": {"keys": len(keys), "digest": digest(keys)},
        "run.json": manifest(run),
    }
    for name in found["files"]:
        if name.endswith(".csv") and name.count("/") < 2:
            found[name] = numbers(run / name)
        elif name.startswith("trials"):
            trials = lines(run / name)
            found[name] = [row | {"prompt": digest([row["prompt"]])} for row in trials]
        elif name == "ablation_heads.jsonl":
            found[name] = lines(run / name)
        elif name == "ablation_outputs.jsonl":
            found[name] = replies(lines(run / name))
    return found


def replies(rows):
    return {"fields": [*rows[0]], "digest": digest(f"{r['id']} {r['output']}" for r in rows)}


def scores_of(scores, detectors):
    return {
        name: {"score": each.values, "ci_low": each.ci_low, "ci_high": each.ci_high}
        | {"trials": each.trials}
        for name in detectors
        for each in [scores[name]]
    }


def curve(evaluation):
    return {"rows": evaluation.to_table(), "replies": replies(evaluation.replies)}


def logits(model, tokenizer):
    """Some of the logits at each step of a short generation, which reads the KV cache."""
    inputs = tokenizer([CONTEXT], return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(**inputs, max_new_tokens=3, **options).logits)[:, 100:106]


def lens(width):
    ramp = torch.arange(width * width).view(width, width) % 7 / 50
    save_file({f"{layer}.weight": ramp * (layer + 1) for layer in range(3)}, "lens.safetensors")
    return "lens.safetensors"


def detected(model, run):
    """A copy of the model's run, for one case to add to."""
    if not Path(f"{model}-run").exists():
        probes = {
            "llama": ("--forced", "--trials", 4, "--lengths", 300, "--max-new-tokens", 2),
            "planted": ("--probes", "ask.jsonl"),
        }
        succeeds("detect", model, "-o", f"{model}-run", *probes[model], *CPU)
    return shutil.copytree(f"{model}-run", run)


@for_each_family
def detect_forced(model, tokenizer):
    scores = locos.detect(model, tokenizer, ROWS, DETECTORS, forced=True, lens=lens(32))
    return scores_of(scores, DETECTORS) | {"by_trial": scores.by_trial}


@case
def detect_gated():
    """The model fails the last two rows. None has a question for qr to read."""
    rows = planted_rows("ask", 8) + planted_rows("today", 2)
    detectors = [name for name in DETECTORS if name != "qr"]
    scores = locos.detect(backed_up_model(), planted_tokenizer(), rows, detectors, lens=lens(64))
    return scores_of(scores, detectors) | {"by_trial": scores.by_trial}


@case
def detect_generated_probes():
    detect = partial(locos.detect, shared_model(), tiny_tokenizer(), forced=True, trials=4)
    builtin, needles = detect(lengths=300, seed=1), detect("nolima=needles.json", lengths=120)
    comparison = locos.compare(builtin, needles, k=3)
    return {
        "builtin": scores_of(builtin, ["locos", "wu"]),
        "by_kind": {kind: scores.values for kind, scores in builtin.by_kind.items()},
        "needles": scores_of(needles, ["locos", "wu"]),
        "spearman": comparison.spearman,
    }


@case
def detect_command():
    sets = "--probes", "nolima=needles.json,rows.jsonl", "--lengths", 120, "--trials", 3
    succeeds("detect", "llama", "-o", "needles", *sets, "--forced", "--detectors", "locos,wu", *CPU)
    return {
        "builtin": contents(detected("llama", "builtin")),
        "file": contents(detected("planted", "file")),
        "needles": contents("needles"),
    }


@for_each_family
def evaluate_modes(model, tokenizer):
    options = {"k": 3, "controls": [], "max_new_tokens": 2}
    evaluate = partial(locos.evaluate, model, tokenizer, HEADS, ROWS, **options)
    found = {
        f"{mode} {scope}": evaluate(mode=mode, scope=scope) for mode in MODES for scope in SCOPES
    }
    found["raw"] = evaluate(mode="query-zero", isolate=False)
    found["text"] = locos.evaluate(
        model, tokenizer, HEADS, "text", 3, "output-zero", controls=[], trials=2
    )
    return {name: curve(evaluation) for name, evaluation in found.items()}


@case
def evaluate_with_controls():
    model, tokenizer = shared_model(), tiny_tokenizer()
    scores = locos.detect(model, tokenizer, forced=True, trials=4, lengths=300)
    found = locos.evaluate(model, tokenizer, scores, k=2, trials=2, draws=2, max_new_tokens=2)
    difference = found.difference("locos", "none", 2, "gold_logprob")
    return curve(found) | {"difference": difference, "overlap": found.overlap}


@case
def evaluate_with_a_grader():
    model, tokenizer, rows = backed_up_model(), planted_tokenizer(), planted_rows("ask", 4)
    rankings = {"both": ["0-2", "1-2"], "idle": ["0-3", "2-0"]}
    evaluate = partial(locos.evaluate, model, tokenizer, rankings, rows, [1, 2], "output-zero")
    return {"plain": curve(evaluate()), "graded": curve(evaluate(lambda reply, _: "r" in reply))}


@case
def ablate_modes():
    run = detected("llama", "modes")
    small = "--k", 2, "--trials", 2, "--draws", 1, *CPU
    succeeds(
        "ablate",
        run,
        *small,
        "--tasks",
        "probes,probes:literal,text,arithmetic",
        "--max-new-tokens",
        2,
    )
    for mode in MODES:
        for scope in SCOPES:
            succeeds("ablate", run, *small, "--heads", "locos", "--mode", mode, "--scope", scope)
    return contents(run)


@case
def ablate_graded_and_sampled():
    run = detected("planted", "graded")
    task = "--heads", "locos,random", "--k", 1, "--draws", 2, "--mode", "output-zero", *CPU
    succeeds("ablate", run, *task, "--tasks", "probes,ask.jsonl", "--grade", "frozen_grading:grade")
    sampling = "--temperature", 2, "--top-k", 5, "--top-p", 0.9, "--seeds", 2
    succeeds("ablate", run, *task, "--tasks", "task.jsonl", *sampling, "--max-new-tokens", 3)
    return contents(run)


@case
def study_and_report():
    sizes = "--probes", "ask.jsonl", "--k", "1,2", "--heads", "locos,random", "--ablation-trials", 4
    succeeds("study", "planted", "-o", "study", *sizes, *CPU)
    return contents("study") | {"report": succeeds("report", "study", "--json").json()}


@case
def study_with_a_joint_ranking():
    detection = "--forced", "--trials", 3, "--lengths", 300, "--detectors", "locos,locos-joint"
    ablation = "--heads", "locos,locos-joint", "--k", 2, "--ablation-trials", 2
    succeeds("study", "llama", "-o", "joint", *detection, *ablation, "--max-new-tokens", 2, *CPU)
    assert manifest(Path("joint"))["relay"]
    return contents("joint")


@case
def dry_runs():
    run = detected("llama", "dry")
    commands = {
        "detect": ("detect", "llama", "-o", "new", "--trials", 6, "--lengths", 300),
        "study": (
            "study",
            "llama",
            "-o",
            "new",
            "--trials",
            6,
            "--ablation-trials",
            4,
            "--detectors",
            "locos,atp,locos-joint",
        ),
        "file": ("study", "planted", "-o", "new", "--probes", "ask.jsonl"),
        "ablate": ("ablate", run, "--k", "1,2", "--trials", 4, "--tasks", "probes,text"),
        "compress": ("compress", run, "--length", 450, *flags(SMALL_CACHE)),
    }
    return {
        name: succeeds(*words, *CPU, "--dry-run", "--json").json()
        for name, words in commands.items()
    }


@for_each_family
def compress(model, tokenizer):
    options = {"budgets": 0.5, "bits": 16, "length": 450, "max_new_tokens": 2, **SMALL_CACHE}
    result = locos.compress(
        model, tokenizer, [CONTEXT, CONTEXT * 2], rivals={"own": HEADS}, **options
    )
    with locos.compressed(model, result, keep=0.5):
        trimmed = logits(model, tokenizer)
    return {"rows": result.to_table(), "divergence": result.divergence(), "compressed": trimmed}


@case
def compress_command():
    run, model = detected("llama", "compressed"), shared_model()
    options = "--heads", "fisher,locos,random", "--budgets", 0.5, "--length", 450
    options += "--bits", 16
    succeeds("compress", run, *options, *flags(SMALL_CACHE), *CPU)
    with locos.compressed(model, run, keep=0.3):
        trimmed = logits(model, tiny_tokenizer())
    return contents(run) | {"compressed": trimmed}


@for_each_family
def cite(model, tokenizer):
    cite = partial(locos.cite, model, tokenizer, PASSAGES, QUESTION, checker=None)
    return {
        "given": cite(ANSWER),
        "precise": cite(ANSWER, precise=True),
        "generated": cite(max_new_tokens=4),
    }


@case
def cite_command():
    row = {"question": QUESTION, "passages": PASSAGES}
    write_lines(Path("cite.jsonl"), [row | {"answer": ANSWER}, row])
    for name, options in (("fast", []), ("precise", ["--precise"])):
        succeeds(
            "cite",
            "llama",
            "cite.jsonl",
            "--checker=none",
            "-o",
            f"{name}.jsonl",
            *options,
            "--max-new-tokens",
            4,
            *CPU,
        )
    return {name: lines(Path(f"{name}.jsonl")) for name in ("fast", "precise")}


@for_each_family
def explain_and_trace(model, tokenizer):
    explain = partial(locos.explain, model, tokenizer, f"{FAR} {NEAR}", "Who came?")
    found = {"given": explain(HEADS[:2], answer="Maya came"), "own": explain(max_new_tokens=2)}
    trace = locos.trace(model, tokenizer, ROWS[1], HEADS[:2], forced=True)
    fields = "answer_tokens", "spans", "heads", "source", "source_by_attention"
    return {
        name: {field: getattr(each, field) for field in fields}
        | {"phi": each.phi.sum(0), "attention": each.attention.mean(0)}
        for name, each in found.items()
    } | {"trace": trace.to_table(), "promoted": trace.promoted}


@case
def explain_command():
    Path("context.txt").write_text(CONTEXT)
    asked = "--context", "context.txt", "--question", "Who came?", "--answer", "Maya", "--k", 3
    return {
        name: succeeds("explain", target, *asked, "-o", "page.html", "--json", *CPU).json()
        for name, target in (("model", "llama"), ("run", detected("llama", "explained")))
    }


@for_each_family
def ablated_and_scaled(model, tokenizer):
    found = {}
    for mode in MODES:
        for scope in SCOPES:
            options = {"scope": scope, "tokenizer": tokenizer, "calibration": [FILLER, FAR]}
            with locos.ablated(model, HEADS, mode, **options):
                found[f"{mode} {scope}"] = logits(model, tokenizer)
    with locos.scaled(model, HEADS, 1.7):
        found["scaled"] = logits(model, tokenizer)
    factor = torch.tensor(0.5, requires_grad=True)
    with locos.scaled(model, HEADS, factor):
        logit = model(**tokenizer([CONTEXT], return_tensors="pt")).logits[0, -1, 100]
        (found["gradient"],) = torch.autograd.grad(logit, factor)
    return found


@case
def export():
    run, found = detected("llama", "exported"), {}
    formats = {
        "csv": "heads.csv",
        "retrieval-head": "retrieval.json",
        "headkv": "headkv.json",
        "duoattention": "duo",
        "kvpress": "press",
        "qrhead": "heads.yaml",
        "compresskv": "compresskv.json",
        "core": "core.json",
        "locos-json": "locos.json",
    }
    for name, path in formats.items():
        k = () if name in ("retrieval-head", "headkv", "compresskv") else ("--k", 3)
        printed = succeeds("export", run, "--format", name, *k, "-o", path, "--json").json()
        files = sorted(Path(path).glob("[!.]*")) or [Path(path)]
        found[name] = {
            "printed": printed,
            "heads": [*locos.load_heads(path)],
            "files": {file.name: exported(file) for file in files},
        }
    for mode in ("query-mean", "output-zero"):
        words = "--format", "checkpoint", "--k", 3, "--mode", mode, "-o", mode, "--json", *CPU
        printed = succeeds("export", run, *words).json()
        weights = load_file(f"{mode}/model.safetensors")
        norms = {name: weights[name].norm() for name in weights if "attn" in name}
        found[mode] = {"printed": printed, "norms": norms}
    return found


def exported(file):
    if file.suffix == ".json":
        return json.loads(file.read_bytes())
    if file.suffix == ".csv":
        return numbers(file)
    if file.suffix == ".tsv":
        return np.loadtxt(file)
    return yaml.safe_load(file.read_text()) if file.suffix == ".yaml" else None


@case
def command_options():
    found = {}
    commands = "study detect ablate report cite explain export compress check"
    for command in commands.split():
        with mock.patch.dict("os.environ", COLUMNS="250"):
            text = re.sub(r"\x1b\[[\d;]*m", "", succeeds(command, "--help").stdout)
        # An option starts a line of the help; one that a description mentions is indented further.
        starts = re.findall(r"^[│ *]{1,6}(-\S+(?: +-\S+)*)", text, re.MULTILINE)
        found[command] = sorted(
            set(re.findall(r"--?[a-z][\w-]*", " ".join(starts))) - {"-h", "--help"}
        )
    return found


@case
def signatures():
    def parameters(function):
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        return str(inspect.Signature(bare))

    public = {name: getattr(locos, name) for name in locos.__all__}
    functions = {name: parameters(f) for name, f in public.items() if inspect.isfunction(f)}
    return {"names": sorted(public)} | functions
