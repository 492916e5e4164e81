"""KL against bytes: locos's plans, streaming alone, and transformers' quantised cache.

python -m experiments.kv_plans xquad.en.json FOLDER MODEL [MODEL ...]

Each context is read once and then serves every cache. Results are stored context by context, so
the command can be stopped and repeated. The rival needs optimum-quanto.
"""

import argparse
import json
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from transformers import QuantizedCache

from experiments.kv_rivals import xquad_rows
from locos._cache.block import checked_layers
from locos._cache.budgets import _compare_group, _references, _teacher_force
from locos._cache.prompts import Prompts, default_source
from locos._cache.study import CompressionStudy, fisher_job
from locos._heads import BLOCK, EXACT, shrink_of
from locos._model.checks import verified
from locos._model.edits import CacheEdits, Window
from locos._model.loading import Source, quieten
from locos._options import CompressSettings
from locos._run.journal import Journal
from locos._run.runner import Runner, request_for
from locos._stats import mean_interval

TOKENS, QUESTIONS, LONG_REPLY = 32000, 8, 64
OURS, STREAMING = "locos: 4 bits and streaming", "streaming alone"
# The sizes of quanto's 4 and 2 bits, with a 16-bit scale and offset for 64 numbers, and two more.
SIZES = {OURS: (16 / 4.5, 6, 16 / 2.5, 10), STREAMING: (16 / 4.5, 16 / 2.5, 10)}
# By name, the axis of its keys. By channel works only on a multiple of 64 tokens.
RIVALS = {"transformers' quanto": 0, "quanto, keys by channel": -1}


def plans(study):
    """By method and size at TOKENS, the budget with the most heads that fit."""
    found, heads = {}, study.rankings["fisher"]
    for method, sizes in SIZES.items():
        for size in sizes:
            sized = replace(study, settings=study.settings.model_copy(update={"shrink": size}))
            bits = 4 if method == OURS else EXACT
            budget = sized._budget(heads[: sized._most_heads(heads, bits)], bits)
            found[method, shrink_of(study.layers, budget, TOKENS)] = budget
    return found


@contextmanager
def quantised(cache, config, tokens, bits, axis):
    """The context's keys and values as transformers' cache returns them after a prefill.

    It keeps the next 128 tokens exactly, which is more than a question and its reply take here.
    """
    tokens -= tokens % BLOCK if axis else 0
    rival, exact = QuantizedCache("quanto", config, nbits=bits, axis_key=axis), []
    for index, layer in enumerate(cache._cache.layers):
        exact.append([states[:, :, :tokens].clone() for states in layer.buffers])
        rival.update(*exact[-1], index)
        returned = rival.update(*(states[:, :, :1] for states in exact[-1]), index)
        for states, own in zip(layer.buffers, returned, strict=True):
            states[:, :, :tokens] = own[:, :, :tokens]
    yield
    for layer, pair in zip(cache._cache.layers, exact, strict=True):
        for states, own in zip(layer.buffers, pair, strict=True):
            states[:, :, :tokens] = own


def on_context(runner, study, asked):
    """A record for each cache and each (task, trial) of ``asked``, which share their context."""
    engine, tasks = runner.engine, study.prompts.tasks
    rules = [runner.with_eos(tasks[task].rules) for task, _ in asked]
    requests = [replace(request_for(t, r), gold=()) for (_, t), r in zip(asked, rules, strict=True)]
    graded, tokens = [bool(tasks[task].grade) for task, _ in asked], requests[0].context
    for batch in engine.read(requests):
        cache, group = batch.cache, _references(batch)
        logits = _teacher_force(cache, [each.capture for each in group])[1]
        cache.rewind()
        found = {("full", 1, 1): _compare_group(cache, group, logits, (), graded)}
        for name, budget in plans(study).items():
            edits = CacheEdits.of(study.shape, study.layers, budget).question
            tested = shrink_of(study.layers, budget, tokens)
            found[*name, tested] = _compare_group(cache, group, logits, edits, graded)
        for name, axis in RIVALS.items():
            for bits in (4, 2):
                with quantised(cache, engine.hook.model.config, tokens, bits, axis):
                    size, no_edit = 16 / (bits + 0.5), [Window([], 0, 0)]
                    found[name, size, size] = _compare_group(cache, group, logits, no_edit, graded)
        for (method, size, tested), results in found.items():
            for at, (answer, kl, *_) in results.items():
                task, trial = asked[at]
                reply = answer and rules[at].text(trial, answer.tokens)
                right = answer and bool(tasks[task].grade(reply, trial.probe))
                record = {"method": method, "size": size, "tested": tested, "tokens": tokens}
                yield record | {"task": task, "group": trial.probe.group, "kl": kl, "right": right}


def measure(name, xquad, folder, contexts):
    source = Source(name)
    with verified(source.model()) as engine:
        runner = replace(Runner.of(engine, source.tokenizer()), journal=Journal(folder / "work"))
        by_text, file = defaultdict(list), folder / "xquad.jsonl"
        for row in xquad_rows(xquad, runner.encoder().measure, None):
            by_text[row["context"]].append(row)
        spread = [rows[:: max(len(rows) // QUESTIONS, 1)][:QUESTIONS] for rows in by_text.values()]
        file.write_text("".join(json.dumps(row) + "\n" for rows in spread for row in rows))
        options = {"calibration_trials": 2 * QUESTIONS, "max_new_tokens": 12, "length": 2150}
        options |= {"long_reply": LONG_REPLY, "project_length": TOKENS, "tasks": [file]}
        settings = CompressSettings.of(**options)
        prompts = Prompts.of(settings, default_source(settings), runner.encoder())
        fisher = np.mean(runner.run(fisher_job(prompts.calibration, settings))[0], axis=0)
        shape, layers = engine.structure.shape, checked_layers(engine)
        study = CompressionStudy(settings, prompts, {"fisher": None}, shape, layers, 0, [*fisher])
        asked, own = defaultdict(list), defaultdict(dict)
        for task, questions in prompts.tasks.items():
            for trial in questions.trials:
                asked[trial.tokens[: trial.context]].append((task, trial))
                own[task][trial.tokens[: trial.context]] = None
        each_task = ([*texts] for task, texts in own.items() if prompts.tasks[task].grade)
        ordered = [text for texts in [*zip(*each_task, strict=False)][:contexts] for text in texts]
        for number, text in enumerate(ordered):
            if not (stored := folder / f"context-{number}.json").exists():
                stored.write_text(json.dumps([*on_context(runner, study, asked[text])]))


def summarise(folder, axes):
    """Print a table, and draw the mean KL over the tasks."""
    found = defaultdict(lambda: defaultdict(list))
    for file in sorted(folder.glob("context-*.json")):
        for record in json.loads(file.read_text()):
            found[record["method"], record["size"]][Path(record["task"]).stem].append(record)
    full, curves = found["full", 1], defaultdict(list)
    tokens = [record["tokens"] for records in full.values() for record in records]
    print(f"\n{folder.name}, contexts of {min(tokens)} to {max(tokens)} tokens\n")
    tasks = " | ".join(f"{task} ({len(records)})" for task, records in full.items())
    print(f"| cache | at {TOKENS:,} | as tested | {tasks} | mean | right |\n|---{'|--:' * 8}|")
    for (method, size), by_task in sorted(found.items(), key=lambda item: item[0][1]):
        every = [record for records in by_task.values() for record in records]
        kls = [np.mean([record["kl"] for record in by_task[task]]) for task in full]
        # Each task weighs the same.
        weighed = [
            r["kl"] * len(every) / len(own) / len(full) for own in by_task.values() for r in own
        ]
        mean, low, high = mean_interval(weighed, [record["group"] for record in every])
        cells = f"{size:.1f}", f"{np.mean([r['tested'] for r in every]):.1f}"
        cells += (*(f"{kl:.3f}" for kl in kls), f"{mean:.3f} [{low:.3f}, {high:.3f}]")
        print(f"| {method} | {' | '.join(cells)} | {sum(bool(r['right']) for r in every)} |")
        curves[method].append((size, mean, mean - low, high - mean))
    for method, marker in zip([*SIZES, *RIVALS], "osD^", strict=True):
        size, mean, *errors = np.array(curves[method]).T
        axes.errorbar(size, mean, errors, marker=marker, label=method, capsize=2)
    axes.axhline(0.05, color="grey", linestyle=":", linewidth=1)
    axes.set(yscale="log", title=folder.name, xlabel=f"times smaller at {TOKENS:,} tokens")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("xquad", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--contexts", type=int, default=2, help="for each task")
    options = parser.parse_args()
    quieten()
    figure = Figure((2.5 + 3.5 * len(options.models), 3.8), layout="constrained")
    panels = figure.subplots(1, len(options.models), sharey=True, squeeze=False)[0]
    for name, axes in zip(options.models, panels, strict=True):
        (folder := options.folder / Path(name).name).mkdir(parents=True, exist_ok=True)
        if len([*folder.glob("context-*.json")]) < 3 * options.contexts:
            measure(name, options.xquad, folder, options.contexts)
        summarise(folder, axes)
    panels[0].set_ylabel("KL from the full cache, nats a token")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(options.folder / "kv-cache.png", dpi=110)


if __name__ == "__main__":
    main()
