"""``locos.trace``: one trial's LOCOS scores at each step, and the tokens that a head promotes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from locos._data.files import read_probes
from locos._detect.scoring import GradedReply, PrefilledTrial, score_rows
from locos._detectors import Detector
from locos._detectors.detector import View
from locos._detectors.locos import contrast
from locos._errors import InputError, LocosError, python_call
from locos._heads import Head, HeadLike, query_heads
from locos._model.checks import verified
from locos._model.modules import bias_vector
from locos._model.structure import Structure
from locos._options import DetectSettings
from locos._run.runner import Runner, request_for
from locos._run.sources import OwnRows
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Framing, Probe
from locos._text.replies import MAX_NEW_TOKENS, ReplyRules, locate

_PROMOTED_TOKENS = 10
# Stands for a message's text, to find where a chat template puts it.
_PLACEHOLDER = "\0"


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A step is the attention row that predicts one token of the reply."""

    reply: str
    tokens: list[str]
    # [steps], bool: the token is part of the answer.
    answer: np.ndarray
    heads: list[Head]
    # [steps, heads]: the LOCOS score. Its mean over the answer's steps is the trial's score.
    by_step: np.ndarray
    # The tokens whose logits a head's output raises most, and by how much: the mean over the
    # answer's steps, or over all if the reply lacks the answer.
    promoted: dict[Head, list[tuple[str, float]]]

    def to_table(self) -> list[dict[str, object]]:
        """A row for each step and head; ``pandas.DataFrame`` takes it as it is."""
        return [
            {"step": step, "token": token, "answer": bool(self.answer[step])}
            | {**head._asdict(), "score": float(score)}
            for step, token in enumerate(self.tokens)
            for head, score in zip(self.heads, self.by_step[step], strict=True)
        ]

    def __repr__(self) -> str:
        return f"<Trace of {len(self.heads)} heads over {len(self.tokens)} steps: {self.reply!r}>"


@python_call()
def trace(
    model: Any,
    tokenizer: Any,
    row: Mapping[str, Any],
    heads: Iterable[HeadLike],
    *,
    forced: bool = False,
    thinking: bool = False,
    max_new_tokens: int | None = None,
) -> Trace:
    """The heads' LOCOS scores at each step of one reply, and the tokens that they promote.

    ``row`` is a row of a probe file, or one of ``scores.best_trials(head)``, which is traced
    with the reply that it was scored on.
    """
    if not (chosen := query_heads(heads)):
        raise InputError("A trace needs at least one head.")
    is_stored_trial = "prompt_tokens" in row
    probes = [] if is_stored_trial else read_probes([row])
    settings = DetectSettings.of(forced=forced, thinking=thinking, max_new_tokens=max_new_tokens)
    with verified(model) as engine:
        engine.structure.shape.require(*chosen)
        runner = Runner.of(engine, tokenizer)
        if is_stored_trial:
            # A stored trial is ungraded if its answer was forced.
            forced = forced or row["correct"] is None
            rules, trial, reply = _replay(runner, row, forced=forced)
            return _trace(runner, rules, trial, reply, chosen, forced=forced)
        rules = runner.with_eos(OwnRows(settings, probes).rules(runner.encoder(thinks=thinking)))
        (trial,) = rules.encoder.encode_all(probes)
        return _trace(runner, rules, trial, None, chosen, forced=forced)


def _trace(
    runner: Runner,
    rules: ReplyRules,
    trial: Trial,
    generated: Sequence[int] | None,
    heads: Sequence[Head],
    *,
    forced: bool,
) -> Trace:
    """``generated`` is the reply's tokens, or None to generate them."""
    engine, encoder, trial = runner.engine, rules.encoder, trial.forcing if forced else trial
    batch = next(engine.read([request_for(trial, rules)]))
    if forced:
        generated, reply = trial.gold, rules.supplied(trial.gold)
        steps = list(range(len(generated)))
    else:
        generated = batch.answer()[0].tokens if generated is None else generated
        reply = rules.parse(trial, generated)
        span = locate(reply.text, trial.probe.answers)
        steps = reply.steps(span) if span else []
    if not reply.tokens:
        raise LocosError("The model gave an empty reply. With forced=True the answer is supplied.")
    scores: dict[int, Tensor] = {}
    outputs: dict[int, Tensor] = {}

    def keep_scores(view: View) -> Tensor:
        scores[view.layer] = contrast(view.phi, view.needle).cpu()
        return scores[view.layer].sum(-1)

    def keep_outputs(layer: int, by_head: Tensor) -> None:
        outputs[layer] = by_head[0, -len(reply.tokens) :]

    graded, (prompt,) = GradedReply(generated[: reply.thought], reply.tokens, steps), batch.prefixes
    with ExitStack() as hooks:
        for layer in engine.structure.layers:
            hooks.enter_context(layer.output.visiting(partial(keep_outputs, layer.index)))
        prefilled = PrefilledTrial(trial, graded, [Detector(keep_scores)], prompt, prompt)
        score_rows(engine, batch.cache, encoder, [prefilled], None)

    promoted = {}
    for head in heads:
        output = outputs[head.layer][steps or slice(None), head.head].float().mean(0)
        promoted[head] = promoted_tokens(engine.structure, encoder, head, output)
    return Trace(
        reply=reply.text,
        tokens=[encoder.piece(token) for token in reply.tokens],
        answer=np.isin(range(len(reply.tokens)), steps),
        heads=list(heads),
        by_step=torch.stack([scores[head.layer][head.head] for head in heads], dim=1).numpy(),
        promoted=promoted,
    )


def _replay(
    runner: Runner, row: Mapping[str, Any], *, forced: bool
) -> tuple[ReplyRules, Trial, Sequence[int]]:
    """A stored trial and the tokens of its reply. The row holds both only as text."""
    output, fallback, has_thought = row["output"], None, False
    # The row does not say whether thinking was on, so both chat templates are tried.
    for encoder in (runner.encoder(thinks=thinks) for thinks in (True, False)):
        trial = _stored_trial(encoder, row)
        if not trial or (trial.prompt, len(trial.tokens)) != (row["prompt"], row["prompt_tokens"]):
            continue
        limit = len(output.encode()) + MAX_NEW_TOKENS
        rules = runner.with_eos(ReplyRules(encoder, (), limit, "never"))
        if forced:
            return rules, trial, trial.gold
        (answer,) = next(runner.engine.read([request_for(trial, rules)])).answer()
        reply = rules.parse(trial, answer.tokens)
        # The token limit may have split the stored reply's last character.
        if reply.text.startswith(output.rstrip("\ufffd")):
            last = max(reply.steps((0, len(output))), default=-1)
            return rules, trial, answer.tokens[: reply.thought + last + 1]
        # Rounding depends on the batch and can change a reply. The stored text is then forced,
        # which is possible only if there was no thinking before it.
        forcing = encoder.encode(replace(trial.probe, answers=(output,))).forcing
        fallback = rules, replace(forcing, probe=trial.probe), forcing.gold
        has_thought |= reply.thought > 0
    if fallback is None or has_thought:
        raise InputError(f"This model and tokenizer do not give the trial {row['id']} again.")
    return fallback


def _raw_probe(row: Mapping[str, Any], shift: int = 0) -> Probe:
    """The stored prompt as a probe with no template. Evidence offsets move left by ``shift``."""
    evidence = tuple((start - shift, end - shift) for start, end in row["evidence"])
    return Probe(row["id"], row["prompt"], None, (row["answer"], *row["aliases"]), evidence, "")


def _stored_trial(encoder: Encoder, row: Mapping[str, Any]) -> Trial | None:
    """Encode a stored prompt again. None if it does not match this tokenizer's chat template.

    The messages are first cut out of the template: special tokens in them count as plain text.
    """
    if row["question"] is None:
        return encoder.encode(_raw_probe(row))
    for system in ("", _PLACEHOLDER):
        blank = Probe("", _PLACEHOLDER, "", (), (), "", framing=Framing(after="", system=system))
        *first, last = map(re.escape, encoder.encode(blank).prompt.split(_PLACEHOLDER))
        pattern = rf"{'(?P<system>.*?)'.join(first)}(?P<turn>.*){last}(?P<reply>.*)"
        if found := re.fullmatch(pattern, row["prompt"], re.DOTALL):
            before, text, after = found["turn"].partition(found["turn"].strip())
            framing = Framing(before, after, system and found["system"])
            probe = _raw_probe(row, found.start("turn") + len(before))
            probe = replace(probe, text=text, question="", reply=found["reply"], framing=framing)
            return encoder.encode(probe)
    return None


def promoted_tokens(
    structure: Structure, encoder: Encoder, head: Head, output: Tensor, *, normed: bool = False
) -> list[tuple[str, float]]:
    """The largest of W_U W_O z: what the output adds to each logit.

    LOCOS leaves out the final norm. ``normed`` applies it, as a logit lens does.
    """
    projection = next(
        layer.output.module for layer in structure.layers if layer.index == head.layer
    )
    w_o = structure.matrix(projection).split(len(output), dim=1)[head.head]
    like = structure.input_of(structure.unembedding)
    written = (w_o @ output.to(w_o)).to(like)[None, None]
    if normed and (norm := structure.ending.norm) and not structure.ending.merges_streams:
        written = norm(written) - norm(0 * written)
    logits = structure.unembedding(written)[0, 0].float() - bias_vector(structure.unembedding, like)
    best = logits.topk(min(_PROMOTED_TOKENS, len(logits)))
    return list(zip(map(encoder.piece, best.indices.tolist()), best.values.tolist(), strict=True))
