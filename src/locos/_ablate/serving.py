"""--serve: fill the journal with replies from an inference server, before a stage runs.

Each set of heads is written out as a checkpoint with edited weights, and gets its own server. A
server may silently ignore the edits, so it must first answer some canary prompts as we do.
"""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from locos._ablate.server import Client, ReplyRequest, Tokens, as_text, interruptible, running
from locos._ablate.stage import Measurement
from locos._errors import LocosError, warn
from locos._model.checkpoint import require_holdable, write_checkpoint
from locos._model.edits import Means
from locos._model.engine import Engine
from locos._model.loading import eos_ids
from locos._names import Ablation, Mode
from locos._run.workspace import Workspace
from locos._text.encoding import Encoder, Trial

# Canaries are looked for in this many prompts, at this many final positions of prompt and answer.
_PROMPTS, _POSITIONS = 16, 64
# A canary's token must lead by this many nats: four rounding steps of a bfloat16 logit of 16 to 32.
_MIN_MARGIN = 0.5
# Canaries for each wrong model. A quarter may fail, since rounding errors have a long tail.
_CANARIES = 8
_ANY_OTHER = "another model"


@dataclass
class _AblatedModel:
    name: str
    ablation: Ablation
    calibration: Sequence[Trial]
    # The replies that the journal lacks, by their keys.
    missing: dict[str, ReplyRequest] = field(default_factory=dict)


class Canary(NamedTuple):
    """A prompt after which the ablated model's next word leads by a clear margin."""

    prompt: Tokens
    word: str
    margin: float


def serve_replies(
    command: Sequence[str], space: Workspace, measurements: Sequence[Measurement]
) -> None:
    """Replies that a server cannot give, or cannot be trusted with, are left to our own engine."""
    folder = (space.run.path / "work" / "served").resolve()
    models = _models(space, measurements)
    # A command that was killed may have left a checkpoint.
    shutil.rmtree(folder, ignore_errors=True)
    for model in models:
        require_holdable(space.load_engine(), model.ablation)
    # Pairs of a mode and a wrong model that canaries have shown this server not to run.
    ruled_out: set[tuple[str, str]] = set()
    with interruptible():
        for model in models:
            try:
                _serve(command, space, model, folder, ruled_out)
            finally:
                shutil.rmtree(folder, ignore_errors=True)


def _models(space: Workspace, measurements: Sequence[Measurement]) -> list[_AblatedModel]:
    """Those with missing replies. The largest sets of heads come first: they have most canaries."""
    models: dict[str, _AblatedModel] = {}
    # The text task has no grader. It needs log-probabilities, which a server does not give.
    for each in (m for m in measurements if m.workload.grade):
        rules = space.load_runner().with_eos(each.workload.rules)
        for job, conditions, sampling in each.jobs():
            missing = job.missing(space.journal)
            for (key, ablation), condition in zip(job.conditions, conditions, strict=True):
                name = f"{condition.heads}, k = {condition.k}" if key else "the intact model"
                # With no heads every mode is the same, and this one needs no means.
                served = ablation if key else Ablation(mode="output-zero")
                model = models.setdefault(key, _AblatedModel(name, served, each.calibration))
                for i in sorted(missing.get(key, ())):
                    model.missing[job.key(i, key)] = ReplyRequest(each.trials[i], rules, sampling)
    servable = (each for each in models.values() if each.missing and each.ablation.scope == "all")
    return sorted(servable, key=lambda each: -len(each.ablation.heads))


def _serve(
    command: Sequence[str],
    space: Workspace,
    model: _AblatedModel,
    folder: Path,
    ruled_out: set[tuple[str, str]],
) -> None:
    """Write one model's checkpoint, start a server on it, check it, and store its replies."""
    runner, ablation = space.load_runner(), model.ablation
    engine, encoder = runner.engine, runner.encoder()
    means = runner.means(model.calibration, ablation) if ablation.needs_means else {}
    trials = {request.trial.tokens: request.trial for request in model.missing.values()}
    canaries = _find_canaries(engine, encoder, list(trials.values()), ablation, means)
    for wrong_model, found in canaries.items():
        if not found and (ablation.label, wrong_model) not in ruled_out:
            warn(
                f"No prompt tells {model.name} from {wrong_model}, so a server could not be "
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
    with running(command, folder, folder.with_name("server.log")) as server:
        client = Client(server, encoder, vocabulary)
        _check_canaries(client, canaries)
        ruled_out |= {(ablation.label, wrong_model) for wrong_model in canaries}
        keys = [key for key, request in model.missing.items() if client.can_answer(request)]
        # The server makes its own batches.
        with runner.progress(f"Serving, {model.name}", len(keys)) as advance:
            for at, reply in client.answers([model.missing[key] for key in keys]):
                runner.journal.put({keys[at]: reply})
                advance(1)


def _find_canaries(
    engine: Engine, encoder: Encoder, trials: Sequence[Trial], ablation: Ablation, means: Means
) -> dict[str, list[Canary]]:
    """For each model that a server might run by mistake, prompts on which its next word differs.

    Only one token is compared, because rounding makes longer replies diverge.
    """
    wrong_models = {"the intact model": Ablation()} if ablation.heads else {}
    if ablation.heads and ablation.needs_means:
        zero: Mode = "output-zero" if ablation.hook_point == "output" else "query-zero"
        name = "the model without the biases that hold the means"
        wrong_models[name] = replace(ablation, mode=zero)
    found: dict[str, list[Canary]] = {name: [] for name in (*wrong_models, _ANY_OTHER)}

    def words(tokens: Tensor) -> list[str]:
        return [encoder.decode([token]).strip() for token in tokens.tolist()]

    for trial in trials[:: math.ceil(len(trials) / _PROMPTS)]:
        text = trial.forcing.tokens + trial.gold
        start = max(len(text) - 1 - _POSITIONS, 1)
        if start >= len(text) - 1:
            continue
        best, tokens = _logits(engine, text[:-1], start, ablation, means).topk(2)
        expected, margins = words(tokens[:, 0]), best[:, 0] - best[:, 1]
        # By wrong model and position: the smaller of the two models' margins, and its next word.
        against = {_ANY_OTHER: (margins, [""] * len(expected))}
        for name, wrong in wrong_models.items():
            logits = _logits(engine, text[:-1], start, wrong, means)
            top_logits, top_tokens = logits.max(-1)
            its_margins = top_logits - logits.gather(1, tokens[:, :1])[:, 0]
            against[name] = margins.minimum(its_margins), words(top_tokens)
        for name, (smaller, others) in against.items():
            columns = zip(expected, smaller.tolist(), others, strict=True)
            for at, (word, margin, other) in enumerate(columns):
                # Servers differ in how they spell a special token, a space or part of a character.
                if margin >= _MIN_MARGIN and word not in ("", other) and "\ufffd" not in word:
                    found[name].append(Canary(text[: start + at + 1], word, margin))

    def clearest(canaries: list[Canary]) -> list[Canary]:
        ranked = sorted({c.prompt: c for c in canaries}.values(), key=lambda c: -c.margin)
        # Some servers take only text.
        return list(islice((c for c in ranked if as_text(encoder, c.prompt)), _CANARIES))

    return {name: clearest(canaries) for name, canaries in found.items()}


def _logits(engine: Engine, text: Tokens, start: int, ablation: Ablation, means: Means) -> Tensor:
    """The next-token logits at each position of the text from ``start`` on."""
    cache = engine.prefix_cache()
    with engine.ablating(ablation, means):
        prefixes = cache.prefill([text[:start]])
        return cache.extend(prefixes, [text[start:]], [len(text) - start])[1][0].float()


def _check_canaries(client: Client, by_wrong_model: Mapping[str, Sequence[Canary]]) -> None:
    for wrong_model, canaries in by_wrong_model.items():
        words = client.next_words([canary.prompt for canary in canaries])
        failed = [
            (c, word) for c, word in zip(canaries, words, strict=True) if word.strip() != c.word
        ]
        if len(failed) > len(canaries) // 4:
            canary, word = failed[0]
            raise LocosError(
                f"The server does not give the checkpoint's replies: on {len(failed)} of "
                f"{len(canaries)} prompts its next word differs, as {word!r} for {canary.word!r}. "
                f"It may be running {wrong_model}.\nNone of these replies was stored. Some servers "
                "drop biases, which --mode query-zero and output-zero do not need."
            )
