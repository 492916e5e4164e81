"""Run folders with made-up numbers, written through Run's own save methods."""

import numpy as np

from locos._run.folder import Run
from locos._run.records import (
    CUT,
    AblationOutput,
    AblationRow,
    Compression,
    CompressionRow,
    Detection,
    Estimate,
    Example,
    Manifest,
    ModelInfo,
    PathRow,
    Sender,
    TrialRecord,
)
from locos._run.scores import Scores

# Text that a careless page would run, typeset or reorder.
AWKWARD = '</script><b class="injected">$x^$ & {{ 7 }}</b><!-- שלום مرحبا 🙂'
KS = (1, 5, 20)
# The share of the intact accuracy that is left at each of KS.
LEFT = {
    "locos": (0.9, 0.45, 0.05),
    "attention": (1.0, 0.85, 0.5),
    "wu": (1.0, 0.95, 0.8),
    "bottom": (1.0, 1.0, 0.97),
    "random": (1.0, 0.98, 0.96),
    "layer-random": (1.0, 0.96, 0.85),
}


def detected_run(
    path,
    *,
    name="example/tiny-model",
    query_heads=(8,) * 12,
    kv_heads=(2,) * 12,
    detectors=("locos", "attention", "wu"),
    trials=60,
    text="Yuki",
    filler="The road went on. " * 20,
    warnings=(),
    seed=0,
):
    """Every fifth trial fails, and all do without detectors. ``text`` goes into every trial."""
    model = ModelInfo(
        name=name,
        architecture="LlamaForCausalLM",
        dtype="float32",
        device="cpu",
        weights_hash="a1b2" * 16,
        template_hash="c3d4" * 16,
        query_heads=query_heads,
        kv_heads=kv_heads,
    )
    rng = np.random.default_rng(seed)
    records = [_trial(i, bool(detectors) and i % 5 > 0, text, filler, rng) for i in range(trials)]
    passed = [trial for trial in records if trial.passed]
    manifest = Manifest(
        seed=seed,
        settings={"trials": trials, "probes": "builtin"},
        model=model,
        data_hash="e5f6" * 16,
        versions={"locos": "0.1.0", "torch": "2.13.0"},
        commands=[["locos", "detect", name, "-o", str(path)]],
        detection=Detection(
            detectors=list(detectors),
            trials=trials,
            passed=len(passed),
            forced=False,
            accuracy=Estimate(value=0.8, ci_low=0.7, ci_high=0.9, n=trials) if passed else None,
            no_needle=Estimate(value=0.1, ci_low=0.02, ci_high=0.2, n=trials),
            chance=0.25,
            stability=dict.fromkeys(detectors, 0.85),
            stability_k=10,
            warnings=list(warnings),
        ),
    )
    run = Run(path, manifest)
    run.save_manifest()
    run.save_trials(records)
    lateness = np.array([(head.layer + 1) / len(query_heads) for head in model.shape.heads])
    strength = rng.normal(0.4, 1, len(lateness)) ** 3 * lateness**4 / 10
    kinds = np.array([trial.kind for trial in passed])
    for detector in detectors:
        means = strength + rng.normal(0, 0.03 if detector == "locos" else 0.1, len(strength))
        noise = rng.standard_normal((len(passed), len(means)), dtype=np.float32)
        rows = (means * (1 + noise / 2)).astype(np.float32)
        by_kind = {k: _scores(detector, model, rows[kinds == k], {}) for k in sorted(set(kinds))}
        run.save_scores(_scores(detector, model, rows, by_kind), rows)
    return run


def full_run(path, *, text="Yuki", modes=("query-mean",), **detection):
    """A run with every part: detection, ablation on every sort of task, and compression."""
    run = detected_run(path, text=text, **detection)
    rows = [row("none", 0, 0.1, task="probes:no-needle"), row("none", 0, 0.25, metric="chance")]
    tasks = {"probes": 0.8, "probes:who": 0.7, "probes:what": 0.9, "probes:literal": 0.9}
    tasks |= {"cities": 0.9, "arithmetic": 0.04, "parametric": 0.5, "musique": 0.5, "babilong": 0.6}
    for task, intact in tasks.items():
        rows += _graded(task, "none", 0, "none", intact)
        for mode, heads, k, left in _ablations(modes):
            spared = task in ("cities", "arithmetic", "parametric")
            rows += _graded(task, heads, k, mode, intact * (0.9 + left / 10 if spared else left))
    rows.append(row("none", 0, 2.9, task="text", metric="loss"))
    for mode, heads, k, left in _ablations(modes):
        rows += [
            row(heads, k, 3.2 - 0.3 * left, task="text", metric="loss", mode=mode),
            row(heads, k, 0.9 * (1 - left), task="parametric", metric="dissociation", mode=mode),
            row(heads, k, k * (1.1 - left), metric="contribution", mode=mode),
        ]
    outputs = [
        output(i, r.heads, r.k, i < round(50 * r.value), mode=r.mode, text=text)
        for r in rows
        if (r.task, r.metric) == ("probes", "accuracy")
        for i in range(50)
    ]
    run.save_ablation(rows, outputs)
    _compress(run)
    return run


def row(heads, k, value, *, task="probes", metric="accuracy", mode="query-mean", width=0.08, n=50):
    low, high = value - width, value + width
    if metric in ("accuracy", "rouge_l") and not np.isnan(width):
        low, high = max(low, 0), min(high, 1)
    mode = "none" if heads == "none" else mode
    ends = {"ci_low": low, "ci_high": high}
    return AblationRow(
        task=task, heads=heads, k=k, mode=mode, metric=metric, value=value, n=n, **ends
    )


def cut(heads, k, replies, **where):
    return row(heads, k, replies, metric=CUT, width=float("nan"), **where)


def _ablations(modes):
    return [
        (mode, heads, k, left)
        for mode in modes
        for heads, shares in LEFT.items()
        for k, left in zip(KS, shares, strict=True)
    ]


def _graded(task, heads, k, mode, accuracy):
    values = {"accuracy": accuracy, "rouge_l": accuracy * 0.8, "gold_logprob": 5 * accuracy - 5}
    return [row(heads, k, v, task=task, metric=metric, mode=mode) for metric, v in values.items()]


def _trial(index, passed, text, filler, rng):
    needle = f"{text} lives beside the old lighthouse."
    question = f"Who has seen the sea? ({text})"
    return TrialRecord(
        id=f"trial-{index}",
        prompt=f"{filler}{needle} {filler}\n{question}",
        answer=text,
        output=text if passed else f"Not {text}",
        passed=passed,
        reason=None if passed else "ROUGE-1 recall is 0.00, not above 0.5",
        question=question,
        evidence=[(len(filler), len(filler) + len(needle))],
        group=f"fact-{index % 12}",
        kind=("who", "what")[index % 2],
        prompt_tokens=int(rng.integers(200, 1100)),
        depth=float(rng.random()),
    )


def _scores(detector, model, rows, by_kind):
    mean = rows.mean(axis=0, dtype=float)
    margin = 2 * rows.std(axis=0) / len(rows) ** 0.5
    return Scores(detector, model.shape, mean, mean - margin, mean + margin, len(rows), by_kind)


def output(index, heads, k, correct, *, mode="query-mean", text="Yuki", **changes):
    made = AblationOutput(
        task="probes",
        id=f"eval-{index}",
        heads=heads,
        k=k,
        mode="none" if heads == "none" else mode,
        group=f"fact-{index}",
        kind="who",
        question="Who has seen the sea?",
        evidence=f"{text} lives beside the old lighthouse.",
        answer=text,
        output=text if correct else "Nobody",
        correct=correct,
        rouge_l=float(correct),
        gold_logprob=-0.1 if correct else -6.0,
    )
    return made.model_copy(update=changes)


def _compress(run):
    budgets = [("none", 24, 0.8), ("locos", 6, 0.6), ("locos", 12, 0.78)]
    budgets += [("random", 6, 0.2), ("random", 12, 0.4)]
    run.save_compression(
        [
            CompressionRow(
                task=task,
                heads=heads,
                full_kv_heads=full,
                kv_bytes=(full + 8) * 2**17,
                kv_fraction=(full + 8) / 32,
                accuracy=accuracy,
                ci_low=accuracy - 0.1,
                ci_high=accuracy + 0.1,
                n=48,
            )
            for task in ("probes", "probes:literal")
            for heads, full, accuracy in budgets
        ]
    )
    run.manifest.compression = Compression(
        sink=16,
        recent=240,
        context_tokens=1024,
        hold=0.95,
        best_heads="locos",
        best_kv_fraction=0.625,
        recommendation="Keep the full cache of the top 12 locos KV heads.",
    )
    run.save_manifest()


# Of 100 trials, how many are right when only the top k heads see the evidence.
KEPT = {
    ("none", 0): 80,
    ("no-head", 0): 4,
    **{("locos-circuit", k): n for k, n in {5: 30, 10: 66, 20: 78}.items()},
    **{("locos", k): n for k, n in {5: 8, 10: 12, 20: 20}.items()},
    **{("random", k): n for k, n in {5: 4, 10: 4, 20: 5}.items()},
}


def measured(right, mode, trials=100, **changes):
    """Rows and outputs in which the first so many trials of each set of heads are right."""
    rows = [row(*key, n / trials, mode=mode, n=trials) for key, n in right.items()]
    kls = {key: 2 - 2 * n / trials for key, n in right.items() if key[0] != "none"}
    kls = kls if mode == "keep-only" else {}
    rows += [row(*key, kl, metric="kl", mode=mode, n=trials) for key, kl in kls.items()]
    outputs = [
        output(i, *key, i < n, mode=mode, kl=kls.get(key), **changes)
        for key, n in right.items()
        for i in range(trials)
    ]
    return rows, outputs


def circuit_run(path, *, kept=KEPT, ablated=None, text="Yuki", senders=24, **detection):
    """A run with a learned mask, its test of sufficiency and its paths."""
    detection = {"query_heads": (15,) * 32, "kv_heads": (5,) * 32, "trials": 20} | detection
    run = detected_run(path, **{"detectors": ["locos"]} | detection)
    shape, rng = run.manifest.model.shape, np.random.default_rng(detection.get("seed", 0))
    layers = np.array([head.layer for head in shape.heads])
    mask = rng.random(len(layers)) * np.exp(-(((layers / shape.layers - 0.58) / 0.9) ** 2))
    none = np.full(len(mask), np.nan)
    scores = Scores("locos-circuit", shape, mask, none, none, run.detection.passed)
    run.save_scores(scores, np.zeros((0, len(mask)), np.float32))
    run.detection.detectors.append("locos-circuit")
    run.detection.stability["locos-circuit"] = 0.7
    both = measured(kept, "keep-only"), measured(ablated or {}, "query-mean")
    run.save_ablation(*(a + b for a, b in zip(*both, strict=True)))
    top = scores.top(senders)
    paths = [
        _path(
            a, b, rng.choice([-1, -1, -1, -1, 0.4]) * rng.random() ** 12 / (5 if b in top else 20)
        )
        for a in top
        for b in shape.heads
        if b.layer > a.layer
    ]
    late = np.median([head.layer for head in top])
    roles = ["writer" if head.layer > late else "feeder" for head in top[:-2]] + ["unclear"] * 2
    run.save_paths([_sender(*each, text) for each in zip(top, roles, strict=False)], paths)
    run.save_manifest()
    return run


def _path(sender, receiver, change):
    numbers = {"change": change, "ci_low": change - 0.01, "ci_high": change + 0.01}
    both = {f"{name}_{end}": v for name in ("attention", "score") for end, v in numbers.items()}
    return PathRow(heads="locos-circuit", sender=str(sender), receiver=str(receiver), n=40, **both)


def _sender(head, role, text):
    large, small = Estimate.of((0.5, 0.4, 0.6), 40), Estimate.of((0.01, -0.02, 0.04), 40)
    example = Example(
        question=f"Who has seen the sea? ({text})",
        answer=text,
        query="\n",
        reads=[(text, 0.4), (" lives", 0.1), (" beside", 0.0), (" the", 0.0), (" lighthouse", 0.2)],
        promotes=[(text, 1.5), (f" by {head}", 0.75)],
    )
    return Sender(
        heads="locos-circuit",
        head=str(head),
        role=role,
        attention=0.7,
        direct=large if role == "writer" else small,
        indirect=large if role == "feeder" else small,
        examples=[example] * 2,
    )
