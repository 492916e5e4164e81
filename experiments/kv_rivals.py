"""Inputs for the comparison in docs/results.md: a task file, and KVzip's ranking of heads.

python experiments/kv_rivals.py MODEL xquad.en.json FOLDER
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from locos._cache.prompts import default_source
from locos._model.checks import verified
from locos._model.loading import Source, quieten
from locos._model.observing import rebuild
from locos._options import CompressSettings
from locos._run.runner import Runner
from locos._text.probe import Framing, Probe, scrambled

# Of a context. With its question, a prompt has about 2,048 tokens.
LENGTH = 2020


def xquad_rows(file, measure, count):
    """Questions of the file's second half, each on its paragraph among some of the others."""
    articles = json.loads(file.read_text(encoding="utf-8"))["data"]
    every = [paragraph for article in articles for paragraph in article["paragraphs"]]
    rows, chosen = [], []
    for paragraph in scrambled(every[len(every) // 2 :], lambda each: each["context"]):
        chosen.append(paragraph)
        context = "\n\n".join(each["context"] for each in chosen)
        if measure(context) >= LENGTH:
            rows += [
                {
                    "id": asked["id"],
                    "context": context,
                    "question": asked["question"],
                    "answer": asked["answers"][0]["text"],
                    "answer_prefix": "The answer is",
                    "group": each["qas"][0]["id"],
                }
                for each in chosen
                for asked in each["qas"]
            ]
            chosen = []
    return rows[:count]


def kvzip_scores(engine, encoder, text):
    """Kim et al. 2025: the most attention that any token of a text gets while it is repeated.

    A KV head's score is the maximum over its query heads, the repeating rows and the text's tokens.
    """
    asking = Framing(after="\n\n{question}")
    request = "Repeat the previous context exactly."
    probe = Probe("text", text, request, (), ((0, len(text)),), "text", reply=text, framing=asking)
    trial, shape = encoder.encode(probe), engine.structure.shape
    scores, cache = torch.zeros(shape.layers, max(shape.kv_heads)), engine.prefix_cache()

    def note(call):
        layer, length = engine.hook.layers[call.module], len(engine.hook.layout.positions)
        alpha = rebuild(layer, call, slice(None), length, {}).alpha
        most = alpha[..., trial.needle[0] : trial.needle[-1] + 1].amax((1, 2))
        by_kv_head = most.view(layer.kv_heads, -1).amax(1).cpu()
        scores[layer.index] = scores[layer.index].maximum(by_kv_head)

    (context,) = cache.prefill([trial.tokens[: trial.context]])
    with engine.hook.observing(note):
        cache.advance(context, trial.tokens[trial.context :])
    return scores.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("xquad", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=150)
    options = parser.parse_args()
    quieten()
    source = Source(options.model)
    options.folder.mkdir(parents=True, exist_ok=True)
    with verified(source.model()) as engine:
        encoder = Runner.of(engine, source.tokenizer()).encoder()
        rows = xquad_rows(options.xquad, encoder.measure, options.trials)
        (options.folder / "xquad.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        (probe,) = default_source(CompressSettings(length=LENGTH)).probes("detection", encoder, 1)
        scores = kvzip_scores(engine, encoder, probe.text)
        np.savetxt(options.folder / "kvzip.tsv", scores, delimiter="\t")


if __name__ == "__main__":
    main()
