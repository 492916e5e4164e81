"""The plain computation that the model layer must equal: eager, whole texts, no cache.

It shares no code with the product. What position j adds through a head is
alpha_j * d(logit) / d(alpha_j), so autograd stands in for every family's W_O, gate and multiplier.
"""

from contextlib import ExitStack, contextmanager
from itertools import product

import torch
from torch import nn


def logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()


@torch.no_grad()
def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def logprob(model, prompt, answer):
    rows = logits(model, [*prompt, *answer[:-1]])[len(prompt) - 1 :].log_softmax(-1)
    return float(rows[range(len(answer)), list(answer)].sum())


def attend(model, tokens):
    """The logits, and by attention module its output and its weights [1, heads, rows, keys]."""
    seen = {}

    def note(module, _args, result):
        weights = result[1] if isinstance(result, tuple) and len(result) > 1 else None
        is_square = getattr(weights, "shape", ())[2:] == (len(tokens), len(tokens))
        if is_square and not any(weights is known for _, known in seen.values()):
            seen[module] = result[:2]

    with eager(model), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        return logits(model, tokens), seen


def scores(model, tokenizer, prompt, output, needle, steps=None, translators=None, exact=True):
    """By detector, a score a head. ``steps`` are the output tokens that are the answer."""
    tokens, first = [*prompt, *output[:-1]], len(prompt) - 1
    steps = range(len(output)) if steps is None else steps
    u = model.get_output_embeddings().weight[list(output)].detach()
    _, seen = attend(model, tokens)

    def phi(directions):
        parts = [
            _attribute((written[0, first:] * direction).sum(), weights)
            for (written, weights), direction in zip(seen.values(), directions, strict=True)
        ]
        return torch.cat(parts)[:, first:]

    def contrast(terms):
        found = []
        for step in steps:
            row = terms[:, step, : first + step + 1]
            inside = row[:, list(needle)].sum(-1)
            found.append(
                inside - len(needle) / (row.shape[1] - len(needle)) * (row.sum(-1) - inside)
            )
        return torch.stack(found).mean(0)

    def copies(form):
        counts = [
            sum(
                j in needle and form(tokens[j]) == form(y) for j, y in zip(row, output, strict=True)
            )
            for row in alpha.argmax(-1).tolist()
        ]
        return torch.tensor(counts) / len(needle)

    alpha = torch.cat([weights[0, :, first:] for _, weights in seen.values()]).detach().double()
    raw = phi([u] * len(seen))
    found = {
        "locos": contrast(raw),
        "attention": contrast(alpha),
        "dla": raw[:, list(steps)].sum(-1).mean(-1),
        "wu": copies(lambda token: tokenizer.decode([token]).strip() or token),
        "wu-strict": copies(int),
    }
    if translators is not None:
        linear = phi([u @ (torch.eye(len(a)) + a) for a, _ in translators])
        by_layer = zip(seen.values(), translators, strict=True)
        bias = torch.cat([w[0, :, first:] * (u @ b)[:, None] for (_, w), (_, b) in by_layer])
        found["locos-lens"] = contrast(linear + bias.detach())
    if exact:
        with direct_paths_only(model, tokens):
            direct, seen = attend(model, tokens)
        total = direct[first:][range(len(output)), list(output)].sum()
        terms = torch.cat([_attribute(total, weights) for _, weights in seen.values()])
        found["locos-exact"] = contrast(terms[:, first:])
    return {name: values.numpy() for name, values in found.items()}


@contextmanager
def direct_paths_only(model, tokens):
    """Hold every block's parts at their inputs on this text, and the norms at their sizes.

    A change in an attention output then reaches the logits (before any soft-cap) only directly.
    """
    inputs = {}

    def note(module, *call):
        inputs.pop(module, None)  # Keep them in the order of their last calls.
        inputs[module] = call

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        _, seen = attend(model, tokens)
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    stack = next(blocks for blocks in lists if set(seen) <= set(blocks.modules()))
    norms = [module for module in inputs if "Norm" in type(module).__name__]
    after_attention = [
        norm
        for norm in norms
        if any(inputs[norm][0] and inputs[norm][0][0] is written for written, _ in seen.values())
    ]
    final = [norm for norm in norms[-1:] if norm not in set(stack.modules())]
    config = model.config.get_text_config()
    with ExitStack() as hooks:
        for part in (part for block in stack for part in block.children()):
            if part not in after_attention and not isinstance(part, nn.Dropout):
                hooks.enter_context(
                    part.register_forward_pre_hook(lambda m, *_: inputs[m], with_kwargs=True)
                )
        for norm in after_attention + final:
            hooks.enter_context(norm.register_forward_hook(_frozen(norm, inputs[norm][0][0])))
        if cap := getattr(config, "final_logit_softcapping", None):
            hooks.callback(setattr, config, "final_logit_softcapping", cap)
            config.final_logit_softcapping = None
        yield


@contextmanager
def eager(model):
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def _attribute(total, weights):
    (gradient,) = torch.autograd.grad(total, weights, retain_graph=True)
    return (weights * gradient)[0].detach().double()


def _frozen(norm, clean):
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    weight, bias = (getattr(norm, name, None) for name in ("weight", "bias"))

    def formula(x, centres, offset):
        x, held = (t - centres * t.mean(-1, keepdim=True) for t in (x, clean))
        y = x / (held.square().mean(-1, keepdim=True) + epsilon).sqrt()
        return y * (1 if weight is None else weight + offset) + (0 if bias is None else bias)

    # Layer or RMS norm, with a gain of w or 1 + w.
    form = next(
        form
        for form in product((0, 1), (0, 1))
        if torch.allclose(formula(clean, *form), norm.forward(clean), atol=1e-4)
    )
    return lambda _module, args, _result: formula(args[0], *form)
