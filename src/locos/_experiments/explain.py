"""Tracing one answer back to its context, with no evidence marked."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from locos._errors import InputError, LocosError
from locos._experiments.runner import Runner, request_for
from locos._explanation import Explanation
from locos._heads import Head
from locos._model.attention.observing import Watch, observe
from locos._model.attention.rows import Rows
from locos._model.decoding.engine import Engine
from locos._probes.probe import Probe, Span
from locos._probes.sentences import sentence_spans
from locos._run.records import is_cut
from locos._settings import DetectSettings
from locos._trials.replies import MAX_NEW_TOKENS, ReplyRules

TOP_HEADS = 10


@dataclass(frozen=True)
class _Sentences:
    spans: list[Span]
    # The prompt positions of the context's tokens, and the sentence that each belongs to.
    positions: Tensor
    owners: Tensor

    def contrast(self, phi: Tensor) -> Tensor:
        """LOCOS's contrast with each sentence as the needle: [..., tokens] -> [..., sentences]."""
        # Position 0 draws attention whatever it holds.
        phi = phi * (self.positions > 0)
        inside = phi.new_zeros(*phi.shape[:-1], len(self.spans)).index_add(-1, self.owners, phi)
        n = self.owners.bincount(minlength=len(self.spans))
        return inside - n / (len(self.owners) - n).clamp(min=1) * (phi.sum(-1, True) - inside)

    def source(self, phi: Tensor) -> Span:
        return self.spans[int(self.contrast(phi.sum((0, 1))).argmax())]


def explain(
    engine: Engine,
    tokenizer: Any,
    settings: DetectSettings,
    context: str,
    question: str,
    heads: Sequence[Head] | int = TOP_HEADS,
) -> Explanation:
    """Given a number for ``heads``, take those that most single out a sentence for this answer."""
    if not (isinstance(context, str) and isinstance(question, str)):
        raise InputError(
            "The context and the question must each be one text. Join several passages with "
            '"\\n\\n".join(passages).'
        )
    if not context.strip() or not question.strip():
        raise InputError("An explanation needs a context and a question; one of them is empty.")
    runner, shape = Runner.of(engine, tokenizer), engine.anatomy.shape
    encoder = runner.encoder(thinks=settings.thinking)
    rules = runner.with_eos(
        ReplyRules(encoder, (), settings.max_new_tokens or MAX_NEW_TOKENS, "answer")
    )
    for head in () if isinstance(heads, int) else heads:
        shape.require(head)
    probe = Probe("the context", context, question, (), ((0, len(context)),), "")
    encoder.encode_all([probe])
    trial, offsets = encoder.encode_with_offsets(probe)
    spans = [
        (max(offsets[at][0] - trial.shift, 0), min(offsets[at][1] - trial.shift, len(context)))
        for at in trial.needle
    ]
    sentences = _sentences(context, spans, trial.needle)

    batch = next(engine.read([request_for(trial, rules)]))
    (answer,) = batch.answer()
    tokens, reply = answer.tokens, rules.parse(trial, answer.tokens)
    if is_cut(answer.ending):
        warnings.warn(
            "The answer was cut at the token limit. Raise --max-new-tokens.", stacklevel=3
        )
    if not reply.text:
        raise LocosError("The model gave an empty answer, so there is nothing to explain.")
    steps = reply.steps((0, len(reply.text)))
    fed = [trial.tokens[-1], *tokens]
    branch = batch.store.advance(batch.roots[0], fed[: reply.thought])

    def watch(read: Callable[[int, Tensor, Tensor], None]) -> None:
        def on_context(rows: Rows) -> None:
            phi, alpha = (
                t.cpu()[:, steps][..., sentences.positions] for t in (rows.phi(), rows.alpha)
            )
            read(rows.layer.index, phi, alpha)

        said = fed[reply.thought :][: len(reply.tokens)]
        observe(engine, batch.store, [Watch(branch, said, reply.tokens, on_context)])

    if isinstance(heads, int):
        peaks: list[Tensor] = []
        watch(lambda _layer, phi, _alpha: peaks.append(sentences.contrast(phi.sum(1)).amax(-1)))
        order = torch.cat(peaks).argsort(descending=True, stable=True)
        heads = [shape.heads[index] for index in order[:heads].tolist()]
    chosen = list(dict.fromkeys(heads))
    kept: dict[Head, Tensor] = {}
    watch(
        lambda layer, phi, alpha: kept.update(
            {h: torch.stack([phi[h.head], alpha[h.head]]) for h in chosen if h.layer == layer}
        )
    )
    phi, alpha = torch.stack([kept[head] for head in chosen], dim=1)
    return Explanation(
        context=context,
        question=question,
        answer=reply.text,
        answer_tokens=[reply.text[max(reply.spans[i][0], 0) : reply.spans[i][1]] for i in steps],
        spans=spans,
        heads=chosen,
        phi=phi.numpy(),
        attention=alpha.numpy(),
        source=sentences.source(phi),
        source_by_attention=sentences.source(alpha),
    )


def _sentences(context: str, tokens: list[Span], positions: Sequence[int]) -> _Sentences:
    spans = sentence_spans(context) or [(0, len(context))]
    starts = torch.tensor([start for start, _ in spans])
    # By its last character: a token often begins with the space before its sentence.
    owners = torch.searchsorted(starts, torch.tensor([end - 1 for _, end in tokens]), right=True)
    return _Sentences(spans, torch.tensor(positions), (owners - 1).clamp(min=0))
