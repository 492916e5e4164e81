"""Whether a server runs the ablated model, and not one that it could be mistaken for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from locos._ablation import Ablation, Mode
from locos._errors import LocosError
from locos._experiments.serving.client import Client, Tokens, as_text
from locos._model.edits import Means, ablating
from locos._model.engine import Engine
from locos._trials.encoding import Encoder, Trial

# So many of a task's prompts are searched, each over its last tokens and its answer.
_PROMPTS, _POSITIONS = 16, 64
# A token is certain if it leads by this many nats: four steps of a bfloat16 logit of 16 to 32.
_LEAD = 0.5
# Of so many prompts a quarter may go wrong, since rounding has a long tail.
_WITNESSES = 8
_ANY = "another model"


class Witness(NamedTuple):
    """A prompt after which the ablated model is certain of its next word."""

    prompt: Tokens
    word: str
    lead: float


def witnesses(
    engine: Engine,
    encoder: Encoder,
    trials: Sequence[Trial],
    ablation: Ablation,
    means: Means | None,
) -> dict[str, list[Witness]]:
    """By what a server might run instead, prompts on which that would say something else.

    Only one token is compared, because rounding sends longer replies apart.
    """
    rivals = {"the intact model": Ablation()} if ablation.heads else {}
    if ablation.heads and ablation.needs_means:
        zero: Mode = "output-zero" if ablation.site == "output" else "query-zero"
        rivals["the model without the biases that hold the means"] = replace(ablation, mode=zero)
    found: dict[str, list[Witness]] = {name: [] for name in (*rivals, _ANY)}

    def word(token: int) -> str:
        return encoder.decode([token]).strip()

    for trial in trials[:: -(-len(trials) // _PROMPTS)]:
        text = trial.forcing.tokens + trial.gold
        start = max(len(text) - 1 - _POSITIONS, 1)
        if start >= len(text) - 1:
            continue
        best, tokens = _logits(engine, text[:-1], start, ablation, means).topk(2)
        own, leads = tokens[:, 0].tolist(), best[:, 0] - best[:, 1]
        against = {_ANY: (leads.tolist(), [""] * len(own))}
        for name, rival in rivals.items():
            logits = _logits(engine, text[:-1], start, rival, means)
            theirs, picked = logits.max(-1)
            both = leads.minimum(theirs - logits.gather(1, tokens[:, :1])[:, 0])
            against[name] = both.tolist(), [*map(word, picked.tolist())]
        for name, columns in against.items():
            for at, (said, lead, other) in enumerate(zip(map(word, own), *columns, strict=True)):
                # Servers differ in how they spell a special token, a space or part of a character.
                if lead >= _LEAD and said not in ("", other) and "\ufffd" not in said:
                    found[name].append(Witness(text[: start + at + 1], said, lead))

    def clearest(own: list[Witness]) -> Iterator[Witness]:
        ranked = sorted({w.prompt: w for w in own}.values(), key=lambda w: -w.lead)
        return (witness for witness in ranked if as_text(encoder, witness.prompt))

    return {name: [*islice(clearest(own), _WITNESSES)] for name, own in found.items()}


def require_ablated(client: Client, found: Mapping[str, Sequence[Witness]]) -> None:
    for rival, own in found.items():
        said = client.next_words([witness.prompt for witness in own])
        wrong = [
            (w.word, word) for w, word in zip(own, said, strict=True) if word.strip() != w.word
        ]
        if len(wrong) > len(own) // 4:
            raise LocosError(
                f"The server does not give the checkpoint's replies: on {len(wrong)} of {len(own)} "
                f"prompts its next word differs, as {wrong[0][1]!r} for {wrong[0][0]!r}. It may be "
                f"running {rival}.\nNone of these replies was stored. Some servers drop biases, "
                "which --mode query-zero and output-zero do not need."
            )


def _logits(
    engine: Engine, text: Tokens, start: int, ablation: Ablation, means: Means | None
) -> Tensor:
    store = engine.store()
    with ablating(engine.anatomy, ablation, means):
        roots = store.prefill([text[:start]])
        return store.extend(roots, [text[start:]], [len(text) - start])[1][0].float()
