"""Filling a run's journal from a server, which is started once for each ablated model."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from locos._ablation import Ablation
from locos._errors import warn
from locos._experiments.runner import Answered, Runner, condition_keys, reply_key
from locos._experiments.serving.check import require_ablated, witnesses
from locos._experiments.serving.client import Asked, Client
from locos._experiments.serving.server import interruptible, running
from locos._experiments.stages import AblationStage
from locos._experiments.workspace import Workspace
from locos._model.checkpoint import require_holdable, write_checkpoint
from locos._model.loading import eos_ids
from locos._trials.encoding import Trial


@dataclass
class _Job:
    """One ablated model, and by their keys the replies that the journal lacks of it."""

    name: str
    ablation: Ablation
    calibration: Sequence[Trial]
    due: dict[str, Asked] = field(default_factory=dict)


def serve_replies(words: Sequence[str], space: Workspace, stage: AblationStage) -> None:
    """What a server cannot give, or cannot be trusted with, is left for our own engine."""
    folder, jobs = (space.path / "work" / "served").resolve(), _jobs(space, stage)
    # A command that was killed may have left one.
    shutil.rmtree(folder, ignore_errors=True)
    for job in jobs:
        require_holdable(space.engine, job.ablation)
    # What the server was shown not to be running, in each mode.
    ruled_out: set[tuple[str, str]] = set()
    with interruptible():
        for job in jobs:
            try:
                _serve(words, space, job, folder, ruled_out)
            finally:
                shutil.rmtree(folder, ignore_errors=True)


def _jobs(space: Workspace, stage: AblationStage) -> list[_Job]:
    """The largest sets of heads come first: they show best what a server is running."""
    jobs: dict[str, _Job] = {}
    for workload in (each for each in stage.workloads if each.grade):
        conditions, rules = stage.conditions(workload), space.runner.with_eos(workload.rules)
        calibration, trials = stage.calibration(workload, conditions), stage.trials[workload.name]
        every = (Asked(t, rules, sampling) for sampling in workload.samplings for t in trials)
        by_key = {reply_key(*asked): asked for asked in every}
        for condition, draws in conditions.items():
            for ablation, key in zip(draws, condition_keys(draws, calibration), strict=True):
                name = f"{condition.heads}, k = {condition.k}" if key else "the intact model"
                # With no heads every mode is the same, and this one needs no means.
                own = ablation if key else Ablation(mode="output-zero")
                job = jobs.setdefault(key, _Job(name, own, calibration))
                job.due |= {k + key: a for k, a in by_key.items() if not space.journal.get(k + key)}
    servable = (job for job in jobs.values() if job.due and job.ablation.scope == "all")
    return sorted(servable, key=lambda job: -len(job.ablation.heads))


def _serve(
    words: Sequence[str], space: Workspace, job: _Job, folder: Path, ruled_out: set[tuple[str, str]]
) -> None:
    runner, ablation = space.runner, job.ablation
    engine, encoder = runner.engine, runner.encoder()
    means = runner.means(job.calibration, ablation) if ablation.needs_means else {}
    trials = {asked.trial.tokens: asked.trial for asked in job.due.values()}
    found = witnesses(engine, encoder, [*trials.values()], ablation, means)
    for rival, own in found.items():
        if not own and (ablation.label, rival) not in ruled_out:
            warn(
                f"No prompt tells {job.name} from {rival}, so a server could not be checked. "
                "These replies are computed without one."
            )
            return
    note = {"model": space.model.name, "revision": space.model.revision}
    write_checkpoint(engine, runner.tokenizer, ablation, lambda: means, note, folder)
    # A server would take the model's own penalties and limits as its defaults.
    settings = {"eos_token_id": sorted(eos_ids(engine.tap.model, runner.tokenizer)) or None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    vocabulary = engine.tap.model.config.get_text_config(decoder=True).vocab_size
    # The weights are spoilt now, and the server needs their memory.
    space.unload()
    with running(words, folder, folder.with_name("server.log")) as server:
        client = Client(server, encoder, vocabulary)
        require_ablated(client, found)
        ruled_out |= {(ablation.label, rival) for rival in found}
        due = {key: asked for key, asked in job.due.items() if client.can_answer(asked)}
        _complete(runner, client, replace(job, due=due))


def _complete(runner: Runner, client: Client, job: _Job) -> None:
    keys, every = [*job.due], [*job.due.values()]

    def lacks(index: int, _condition: str) -> bool:
        return not runner.journal.get(keys[index])

    def work(
        _pack: int, members: Sequence[int], _lacking: Sequence[str]
    ) -> Iterator[tuple[dict[str, Answered], int]]:
        for at, answered in client.answers([every[i] for i in members]):
            yield {keys[members[at]]: answered}, 1

    # It is all one pack, whatever our own memory allowed: the server makes its own batches.
    runner.engine.most_tokens = None
    trials, pack = [asked.trial for asked in every], range(len(every))
    runner.complete(f"Serving, {job.name}", trials, [pack], [job.name], lacks, work)
