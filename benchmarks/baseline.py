"""The plain way, as in the paper's code: one detector and one prompt at a time.

Each prompt gets a full prefill on sdpa, then eager single-token steps that return their attention
weights. It knows Llama-style models only, and shares no numerics with the product.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch

from locos._text.replies import gate_failure, locate


@torch.inference_mode()
def _prefill(model, tokens, **options):
    model.set_attn_implementation("sdpa")
    cache = model(input_ids=torch.tensor([tokens], device=model.device), **options).past_key_values
    model.set_attn_implementation("eager")
    return cache


@torch.inference_mode()
def _step(model, tokens, cache, attentions=True):
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, past_key_values=cache, output_attentions=attentions)


def _decode(model, reader, trial, cache, attentions):
    """The reply's tokens, and for each its attention rows: [layers, heads, positions]."""
    said, rows = [], []
    while not said or not reader.ending(trial, said):
        result = _step(model, [(said or trial.tokens)[-1]], cache, attentions)
        said.append(int(result.logits[0, -1].argmax()))
        if attentions:
            rows.append(torch.stack([layer[0, :, -1] for layer in result.attentions]).float())
    return said, rows


def answer(model, reader, trial, heads=(), means=None, first=0):
    """The reply with the heads' queries replaced by their means, from position ``first`` on."""

    def replace_queries(layer, own):
        def hook(_module, _inputs, queries):
            by_head = queries.view(*queries.shape[:2], *means[layer].shape)
            by_head[:, first if queries.shape[1] > 1 else 0 :, own] = means[layer][own].to(queries)

        return model.model.layers[layer].self_attn.q_proj.register_forward_hook(hook)

    with ExitStack() as hooks:
        for layer in {head.layer for head in heads}:
            own = [head.head for head in heads if head.layer == layer]
            hooks.enter_context(replace_queries(layer, own))
        # Generation needs no logits of the prompt, and the paper's ablation computes none.
        cache = _prefill(model, trial.tokens[:-1], logits_to_keep=1)
        return reader.text(trial, _decode(model, reader, trial, cache, attentions=False)[0])


@torch.inference_mode()
def detect(model, reader, trial, detector):
    """A score for each head, or None if the trial does not count."""
    if detector == "window":
        last = range(len(trial.tokens) - 8, len(trial.tokens))
        return _needle_mass(model, trial, last).amax(-1).flatten()
    if detector == "qr":
        null = reader.encoder.encode(replace(trial.probe, question="N/A"))
        asked, blank = (_needle_mass(model, t, t.question).mean(-1) for t in (trial, null))
        return (asked - blank).flatten()
    cache = _prefill(model, trial.tokens[:-1])
    said, rows = _decode(model, reader, trial, cache, attentions=True)
    reply = reader.parse(trial, said)
    if gate_failure(reply.text, trial.probe):
        return None
    steps = reply.steps(locate(reply.text, trial.probe.answers))
    rows, needle = rows[: len(reply.tokens)], list(trial.needle)

    def mean_over(chosen, score):
        return sum(score(step) for step in chosen) / max(len(chosen), 1)

    def phi(step):
        return rows[step] * _written(model, cache, said[step])[..., : rows[step].shape[-1]]

    def contrast(values):
        inside, n = values[..., needle].sum(-1), len(needle)
        return inside - n / (values.shape[-1] - n) * (values.sum(-1) - inside)

    def top_in_needle(step, k):
        weights, places = rows[step].topk(k)
        return weights * torch.isin(places, torch.tensor(needle, device=places.device))

    def copies(step):
        spelt = reader.encoder.tokenizer.decode
        same = [
            j for j in trial.phrase if spelt(trial.tokens[j]).strip() == spelt(said[step]).strip()
        ]
        top = rows[step].argmax(-1)
        return torch.isin(top, torch.tensor(same, device=top.device))

    def contrastive():
        def share(step):
            return (top_in_needle(step, 10) > 0).sum(-1) / 10

        others = [step for step in range(len(rows)) if step not in steps]
        gains = (mean_over(steps, share) - mean_over(others, share)).clamp(min=0)
        bar = 2 * len(needle) / len(trial.tokens) * (1 - 1e-5)
        return gains / gains.sum() if gains.max() >= bar else None

    every = range(len(rows))
    scores = {
        "locos": lambda: mean_over(steps, lambda step: contrast(phi(step))),
        "attention": lambda: mean_over(steps, lambda step: contrast(rows[step])),
        "dla": lambda: mean_over(steps, lambda step: phi(step).sum(-1)),
        "wu": lambda: sum(map(copies, every)) / len(trial.phrase),
        "contrastive": contrastive,
        "headkv-r2": lambda: (
            sum(top_in_needle(s, len(needle)).sum(-1) for s in every) / len(needle)
        ),
        "srh": lambda: sum(rows[step][..., needle].sum(-1) for step in steps),
    }[detector]()
    return None if scores is None else scores.flatten()


def _written(model, cache, token):
    """u_y . W_O v_j: [layers, heads, positions]."""
    heads, found = model.config.num_attention_heads, []
    for block, held in zip(model.model.layers, cache.layers, strict=True):
        direction = model.lm_head.weight[token].float() @ block.self_attn.o_proj.weight.float()
        values = held.values[0].float().repeat_interleave(heads // held.values.shape[1], dim=0)
        found.append(torch.einsum("hkd,hd->hk", values, direction.view(heads, -1)))
    return torch.stack(found)


def _needle_mass(model, trial, rows):
    """[layers, heads, rows]"""
    cache = _prefill(model, trial.tokens[: rows[0]])
    result = _step(model, trial.tokens[rows[0] : rows[-1] + 1], cache)
    return torch.stack([a[0][..., list(trial.needle)].sum(-1) for a in result.attentions]).float()
