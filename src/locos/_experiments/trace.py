"""One trial, looked at closely: LOCOS at each step, and the tokens that a head promotes."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from locos._detectors import Detector
from locos._detectors.locos import contrast
from locos._detectors.view import View
from locos._errors import LocosError
from locos._experiments.passes import Reading, Said, score_rows
from locos._experiments.runner import Runner, request_for
from locos._heads import Head
from locos._model.structure import linear
from locos._model.structure.anatomy import Anatomy
from locos._trace import Trace
from locos._trials.encoding import Trial
from locos._trials.grading import locate
from locos._trials.replies import ReplyRules

PROMOTED = 10


def trace(
    runner: Runner, rules: ReplyRules, trial: Trial, heads: Sequence[Head], *, forced: bool
) -> Trace:
    engine, encoder, trial = runner.engine, rules.encoder, trial.forcing if forced else trial
    batch = next(engine.read([request_for(trial, rules)]))
    generated = list(trial.gold) if forced else batch.answer()[0].tokens
    reply = rules.supplied(generated) if forced else rules.parse(trial, generated)
    if not reply.tokens:
        raise LocosError("The model gave an empty reply. With forced=True the answer is supplied.")
    span = locate(reply.text, trial.probe.answers)
    steps = [*range(len(generated))] if forced else reply.steps(span) if span else []
    scores: dict[int, Tensor] = {}
    outputs: dict[int, Tensor] = {}

    def keep_scores(view: View) -> Tensor:
        scores[view.layer] = contrast(view.phi, view.needle).cpu()
        return scores[view.layer].sum(-1)

    def keep_outputs(layer: int, by_head: Tensor) -> None:
        outputs[layer] = by_head[0, -len(reply.tokens) :]

    said, (root,) = Said(generated[: reply.thought], reply.tokens, steps), batch.roots
    with ExitStack() as hooks:
        for layer in engine.anatomy.layers:
            hooks.enter_context(layer.output.visiting(partial(keep_outputs, layer.index)))
        reading = Reading(trial, said, [Detector(keep_scores)], root, root)
        score_rows(engine, batch.store, encoder, [reading], None)

    promoted = {}
    for head in heads:
        output = outputs[head.layer][steps or slice(None), head.head].float().mean(0)
        best = _logits(engine.anatomy, head, output).topk(PROMOTED)
        tokens = map(encoder.piece, best.indices.tolist())
        promoted[head] = list(zip(tokens, best.values.tolist(), strict=True))
    return Trace(
        reply=reply.text,
        tokens=[encoder.piece(token) for token in reply.tokens],
        answer=torch.tensor([step in steps for step in range(len(reply.tokens))]).numpy(),
        heads=list(heads),
        by_step=torch.stack([scores[head.layer][head.head] for head in heads], dim=1).numpy(),
        promoted=promoted,
    )


def _logits(anatomy: Anatomy, head: Head, output: Tensor) -> Tensor:
    """W_U W_O z: what a head's output adds to each logit, leaving out the norms as LOCOS does."""
    projection = next(layer.output.module for layer in anatomy.layers if layer.index == head.layer)
    own = anatomy.matrix(projection).split(len(output), dim=1)[head.head]
    like = anatomy.input_of(anatomy.unembedding)
    written = (own @ output.to(own)).to(like)[None, None]
    return anatomy.unembedding(written)[0, 0].float() - linear.bias(anatomy.unembedding, like)
