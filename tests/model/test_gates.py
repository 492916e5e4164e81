"""Gates of three kinds have the gradient that finite differences give."""

from dataclasses import replace

import pytest
import torch

import locos
from locos._ablation import Ablation
from locos._model.checks import verified
from locos._model.edits import ablating
from locos._model.gradients import Gate, gate_gradients, gated, log_odds, objectives
from locos._model.observing import Watch

from support import by_hand, oracle
from support.tiny import shared_model

CONTEXT = list(range(300, 324))
QUESTIONS = [[500, 501, 502], [600, 601, 602, 603]]
TARGETS = [700, 701]
# The context is four sentences of this length. A sliding layer sees only the last ones.
SENTENCE = 6


def blend(alternative):
    """g z + (1 - g) z', with a g for each row and head."""
    return Gate(
        lambda at: torch.ones(at.call.output.shape[1:3]),
        lambda at, g: torch.lerp(alternative(at), at.call.output, g[None, :, :, None]),
    )


def mean_query(engine, store, watches, means=None):
    """A mean query is the same whatever the text, so a pass with all heads ablated rotates it."""
    every, queries = Ablation(tuple(engine.anatomy.shape.heads)), {}
    means = means or dict.fromkeys(range(3), torch.linspace(-1, 1, 64).view(4, 16))
    listener = engine.tap.listening(lambda call: queries.update({call.module: call.query}))
    with ablating(engine.anatomy, every, means), listener:
        objectives(store, watches, log_odds)
    return blend(lambda at: engine.tap.output(replace(at.call, query=queries[at.call.module])))


def window(engine, *_):
    def bias(tile):
        dropped = (tile.positions >= 2) & (tile.positions < len(CONTEXT) - 4)
        return dropped * torch.finfo().min

    return blend(lambda at: engine.tap.output(at.call, bias))


def sentence_bias(engine, *_):
    def biased(at, bias):
        return engine.tap.output(
            at.call, lambda tile: bias[tile.rows][:, tile.positions.flatten() // SENTENCE]
        )

    return Gate(lambda at: torch.zeros(at.call.output.shape[1], 5), biased)


def log_probability(logits, targets):
    return logits.log_softmax(-1)[range(len(targets)), targets].sum()


def watches_on(store, questions):
    (context,) = store.prefill([CONTEXT])
    return [Watch(context, question, TARGETS, None) for question in questions]


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "qwen3.5", "jamba"])
@pytest.mark.parametrize(
    ("make", "objective"),
    [(mean_query, log_odds), (window, log_probability), (sentence_bias, log_odds)],
)
def test_the_gradient_equals_finite_differences(family, make, objective):
    def direction(at):
        """Each layer, row and head or sentence moves by an amount of its own."""
        shape = gate.setting(at).shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(at.layer.index))

    def moved(step):
        nudged = replace(gate, setting=lambda at: gate.setting(at) + step * direction(at))
        with gated(engine, watches, nudged):
            return objectives(store, watches, objective)

    with verified(shared_model(family)) as engine:
        store = engine.store()
        watches = watches_on(store, QUESTIONS if store.cuts_back else QUESTIONS[:1])
        gate, found = make(engine, store, watches), torch.zeros(len(watches))
        store.rewind()
        for at, slope in gate_gradients(engine, store, watches, gate, objective):
            assert not slope[: -sum(len(watch.fed) for watch in watches)].any()
            found += torch.stack([(slope * direction(at))[rows].sum() for _, rows in at.watches])
        ends = []
        for step in (0.005, -0.005):
            store.rewind()
            ends.append(moved(step))
    assert found.abs().max() > 0.05
    torch.testing.assert_close(found, (ends[0] - ends[1]) / 0.01, atol=2e-3, rtol=0.01)


@torch.no_grad()
def test_a_closed_gate_is_the_ablation_in_those_rows():
    model, head = shared_model(), locos.Head(1, 2)
    means = by_hand.means(model, "llama", "query-mean", [CONTEXT])
    with by_hand.ablated(model, "llama", [head], "query-mean", means, first=len(CONTEXT)):
        wanted = log_odds(oracle.logits(model, CONTEXT + QUESTIONS[0])[-2:], TARGETS)
    by_layer = {layer: torch.stack([means[layer, h] for h in range(4)]) for layer in range(3)}

    def closed(at):
        return torch.tensor([[float((at.layer.index, h) != head) for h in range(4)]] * 3)

    with verified(model) as engine:
        store = engine.store()
        watches = watches_on(store, QUESTIONS[:1])
        gate = replace(mean_query(engine, store, watches, by_layer), setting=closed)
        store.rewind()
        with gated(engine, watches, gate):
            torch.testing.assert_close(objectives(store, watches, log_odds)[0], wanted)
