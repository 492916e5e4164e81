"""Filling a run's journal from a server, which is started once for each ablated model."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from locos._ablate.measure import ablation_jobs
from locos._ablate.server import Asked, Client, Tokens, as_text, interruptible, running
from locos._ablate.stage import AblationStage
from locos._errors import LocosError, warn
from locos._model.checkpoint import require_holdable, write_checkpoint
from locos._model.edits import Means, ablating
from locos._model.engine import Engine
from locos._model.loading import eos_ids
from locos._names import Ablation, Mode
from locos._run.workspace import Workspace
from locos._text.encoding import Encoder, Trial

# Canaries are looked for in this many prompts, in the last tokens of each and in its answer.
_PROMPTS, _POSITIONS = 16, 64
# A token is certain if it leads by this many nats: four steps of a bfloat16 logit of 16 to 32.
_LEAD = 0.5
# Of this many canaries a quarter may go wrong, since rounding errors have a long tail.
_CANARIES = 8
_ANY = "another model"


@dataclass
class _Model:
    """One ablated model, and by journal key the replies that are missing for it."""

    name: str
    ablation: Ablation
    calibration: Sequence[Trial]
    missing: dict[str, Asked] = field(default_factory=dict)


def serve_replies(words: Sequence[str], space: Workspace, stage: AblationStage) -> None:
    """What a server cannot give, or cannot be trusted with, is left for our own engine."""
    folder, models = (space.run.path / "work" / "served").resolve(), _models(space, stage)
    # A command that was killed may have left one.
    shutil.rmtree(folder, ignore_errors=True)
    for model in models:
        require_holdable(space.load_engine(), model.ablation)
    # By mode, the wrong models that canaries have shown the server not to be running.
    ruled_out: set[tuple[str, str]] = set()
    with interruptible():
        for model in models:
            try:
                _serve(words, space, model, folder, ruled_out)
            finally:
                shutil.rmtree(folder, ignore_errors=True)


def _models(space: Workspace, stage: AblationStage) -> list[_Model]:
    """The largest sets of heads come first: they show best what a server is running."""
    models: dict[str, _Model] = {}
    for workload in (each for each in stage.workloads if each.grade):
        conditions, rules = stage.conditions(workload), space.load_runner().with_eos(workload.rules)
        calibration, trials = stage.calibration(workload, conditions), stage.trials[workload.name]
        for job, names, sampling in ablation_jobs(workload, trials, conditions, calibration):
            missing = job.missing(space.journal)
            for (key, ablation), condition in zip(job.conditions, names, strict=True):
                name = f"{condition.heads}, k = {condition.k}" if key else "the intact model"
                # With no heads every mode is the same, and this one needs no means.
                own = ablation if key else Ablation(mode="output-zero")
                model = models.setdefault(key, _Model(name, own, calibration))
                for i in sorted(missing.get(key, ())):
                    model.missing[job.keys[i] + key] = Asked(trials[i], rules, sampling)
    servable = (each for each in models.values() if each.missing and each.ablation.scope == "all")
    return sorted(servable, key=lambda each: -len(each.ablation.heads))


def _serve(
    words: Sequence[str],
    space: Workspace,
    model: _Model,
    folder: Path,
    ruled_out: set[tuple[str, str]],
) -> None:
    runner, ablation = space.load_runner(), model.ablation
    engine, encoder = runner.engine, runner.encoder()
    means = runner.means(model.calibration, ablation) if ablation.needs_means else {}
    trials = {asked.trial.tokens: asked.trial for asked in model.missing.values()}
    found = find_canaries(engine, encoder, [*trials.values()], ablation, means)
    for alternative, own in found.items():
        if not own and (ablation.label, alternative) not in ruled_out:
            warn(
                f"No prompt tells {model.name} from {alternative}, so a server could not be "
                "checked. These replies are computed without one."
            )
            return
    note = {"model": space.model.name, "revision": space.model.revision}
    write_checkpoint(engine, runner.tokenizer, ablation, lambda: means, note, folder)
    # A server would take the model's own penalties and limits as its defaults.
    settings = {"eos_token_id": sorted(eos_ids(engine.hook.model, runner.tokenizer)) or None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    vocabulary = engine.hook.model.config.get_text_config(decoder=True).vocab_size
    # Writing the checkpoint edited the weights in place, and the server needs their memory.
    space.unload()
    with running(words, folder, folder.with_name("server.log")) as server:
        client = Client(server, encoder, vocabulary)
        require_ablated(client, found)
        ruled_out |= {(ablation.label, alternative) for alternative in found}
        keys = [key for key, asked in model.missing.items() if client.can_answer(asked)]
        # The server makes its own batches.
        with runner.progress(f"Serving, {model.name}", len(keys)) as advance:
            for at, reply in client.answers([model.missing[key] for key in keys]):
                runner.journal.put({keys[at]: reply})
                advance(1)


class Canary(NamedTuple):
    """A prompt after which the ablated model is certain of its next word."""

    prompt: Tokens
    word: str
    lead: float


def find_canaries(
    engine: Engine,
    encoder: Encoder,
    trials: Sequence[Trial],
    ablation: Ablation,
    means: Means | None,
) -> dict[str, list[Canary]]:
    """For each model that a server might run by mistake, prompts on which its next word differs.

    Only one token is compared, because rounding sends longer replies apart.
    """
    alternatives = {"the intact model": Ablation()} if ablation.heads else {}
    if ablation.heads and ablation.needs_means:
        zero: Mode = "output-zero" if ablation.hook_point == "output" else "query-zero"
        alternatives["the model without the biases that hold the means"] = replace(
            ablation, mode=zero
        )
    found: dict[str, list[Canary]] = {name: [] for name in (*alternatives, _ANY)}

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
        for name, alternative in alternatives.items():
            logits = _logits(engine, text[:-1], start, alternative, means)
            theirs, picked = logits.max(-1)
            both = leads.minimum(theirs - logits.gather(1, tokens[:, :1])[:, 0])
            against[name] = both.tolist(), [*map(word, picked.tolist())]
        for name, columns in against.items():
            for at, (said, lead, other) in enumerate(zip(map(word, own), *columns, strict=True)):
                # Servers differ in how they spell a special token, a space or part of a character.
                if lead >= _LEAD and said not in ("", other) and "\ufffd" not in said:
                    found[name].append(Canary(text[: start + at + 1], said, lead))

    def clearest(own: list[Canary]) -> Iterator[Canary]:
        ranked = sorted({c.prompt: c for c in own}.values(), key=lambda c: -c.lead)
        return (canary for canary in ranked if as_text(encoder, canary.prompt))

    return {name: [*islice(clearest(own), _CANARIES)] for name, own in found.items()}


def require_ablated(client: Client, found: Mapping[str, Sequence[Canary]]) -> None:
    for alternative, own in found.items():
        said = client.next_words([canary.prompt for canary in own])
        wrong = [
            (c.word, word) for c, word in zip(own, said, strict=True) if word.strip() != c.word
        ]
        if len(wrong) > len(own) // 4:
            raise LocosError(
                f"The server does not give the checkpoint's replies: on {len(wrong)} of {len(own)} "
                f"prompts its next word differs, as {wrong[0][1]!r} for {wrong[0][0]!r}. It may be "
                f"running {alternative}.\nNone of these replies was stored. Some servers drop "
                "biases, which --mode query-zero and output-zero do not need."
            )


def _logits(
    engine: Engine, text: Tokens, start: int, ablation: Ablation, means: Means | None
) -> Tensor:
    store = engine.store()
    with ablating(engine.structure, ablation, means):
        roots = store.prefill([text[:start]])
        return store.extend(roots, [text[start:]], [len(text) - start])[1][0].float()
