"""The compress job, which finds a plan for the KV cache, and ``compressed``, which applies it."""

import os
import random
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import numpy as np
import torch

from locos._ablate.evaluation import Ranking
from locos._cache.block import Block, checked_layers, require_uncompressed
from locos._cache.prompts import Prompts, Questions, default_source
from locos._cache.search import FEWEST_TEXTS, budget_job
from locos._cache.study import OWN_RANKINGS, CompressionStudy, fisher_job
from locos._data.files import Rows
from locos._detect.job import restore_detection
from locos._detectors import rankers
from locos._errors import InputError, python_call, warn
from locos._export.kv_heads import (
    export_ranking,
    has_ties,
    ranked_kv_heads,
    ranking_of_folder,
    ranking_of_run,
)
from locos._export.reading import read_heads
from locos._heads import Cached, Head, KVRanking, Shape, as_head, kv_order, query_heads
from locos._model.checks import verified
from locos._model.engine import Engine
from locos._model.loading import weights_hash
from locos._model.modules import relative_error
from locos._model.replica import moved
from locos._model.structure import unwrap
from locos._names import INTACT
from locos._options import CompressSettings, as_list, takes_options
from locos._report.formatting import printable
from locos._run import migrate
from locos._run.dry_run import Plan, Planner
from locos._run.folder import MANIFEST, Run
from locos._run.journal import Journal
from locos._run.own_code import is_reference
from locos._run.records import FISHER, OWN_PROMPTS
from locos._run.runner import Job
from locos._run.scores import Scores
from locos._run.workspace import Workspace, in_memory

# The relative error up to which weights count as the same. Rounding to bfloat16 gives 0.002.
_SAME_WEIGHTS = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class CompressionResult:
    """What each budget costs and saves. ``locos.compressed`` takes it as it is."""

    _run: Run

    @property
    def recommendation(self) -> str:
        assert self._run.manifest.compression is not None
        return self._run.manifest.compression.recommendation

    def to_table(self) -> list[dict[str, Any]]:
        """The rows of compression.csv: bytes, accuracy and the bound on its loss."""
        return [row.model_dump() for row in self._run.compression()]

    def divergence(self) -> list[dict[str, Any]]:
        """The rows of divergence.csv: KL and top-token agreement with the full cache."""
        return [row.model_dump() for row in self._run.divergence()]

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the ranking and its recommendation as a DuoAttention folder."""
        model, ranking, path = self._run.manifest.model, ranking_of_run(self._run), Path(folder)
        export_ranking(model, ranking, "duoattention", path, overwrite=overwrite)

    def __repr__(self) -> str:
        from locos._report.terminal import compression_summary

        return compression_summary(self._run)


@takes_options(CompressSettings.options(without="heads"))
def compress(
    model: Any,
    tokenizer: Any,
    prompts: str | os.PathLike[str] | Iterable[str | Mapping[str, Any]] | None = None,
    *,
    rivals: Mapping[str, Ranking] | None = None,
    progress: bool = True,
    **options: Any,
) -> CompressionResult:
    """Rank the KV heads by how much they need the whole context, and find a plan for the cache.

    ``prompts`` is a file, rows or texts to calibrate on; they need no answers. ``rivals`` are
    further rankings of query heads to measure.
    """
    settings = CompressSettings.of(**options)
    if taken := {*OWN_RANKINGS, INTACT} & {*(rivals or ())}:
        raise InputError(f"{min(taken)} is the name of a built-in ranking. Rename it in `rivals`.")
    with in_memory(model, tokenizer, progress) as space:
        shape = space.load_engine().structure.shape
        given = {name: _kv_heads(name, each, shape) for name, each in (rivals or {}).items()}
        run_compression(space, settings, _as_file_or_rows(prompts), given)
    return CompressionResult(space.run)


def run_compression(
    space: Workspace,
    settings: CompressSettings,
    own_prompts: Path | Rows | None = None,
    rankings: Mapping[str, list[Head]] | None = None,
    reset: str = "",
) -> Plan | None:
    """Replace the run's compression study, or begin a run with one. A dry run returns its cost.

    ``own_prompts`` overrides ``settings.prompts``. The ``rankings`` of KV heads are tested too.
    """
    if space.found and not space.read_only:
        restore_detection(space)
    settings = _continued(space, settings, reset)
    source = space.source if space.found else default_source(settings)
    thinks, seed = source.settings.thinking, source.settings.seed
    own_prompts = settings.prompts if own_prompts is None else own_prompts
    prompts = Prompts.of(settings, source, space.encoder(thinks=thinks), own_prompts)
    given = _kv_rankings(space, settings, rankings or {})
    if settings.prompts and FISHER not in given:
        warn(f"--prompts calibrates {FISHER}, which --heads leaves out. They only test the plan.")
    if space.read_only:
        return _priced(Planner(space, thinks=thinks), settings, prompts, given, seed)
    engine = space.load_engine()
    layers = checked_layers(engine)
    if settings.prefill_chunk and (engine.rope_switch or engine.rereads):
        raise InputError("This model's output changes with its chunks. Leave out --prefill-chunk.")
    study = CompressionStudy(settings, prompts, given, engine.structure.shape, layers, seed)
    study.require_reachable()
    if space.found is None:
        space.begin_run(source, only_compress=True)
    run, runner = space.run, space.load_runner()
    if FISHER in given:
        (by_trial,) = runner.run(fisher_job(prompts.calibration, settings))
        study = replace(study, fisher=np.mean(by_trial, axis=0).tolist())
    summary, accuracy, divergence = study.results(study.search.run(runner.run))
    if own_prompts is not None and study.search.deciding != [OWN_PROMPTS]:
        summary.recommendation += (
            f" Your prompts give fewer than {FEWEST_TEXTS} held-out texts, too few to bound the "
            "KL, so the other tasks decided too."
        )
    if not source.holds_out:
        summary.recommendation += " Nothing was held out."
    scored = (name for name in given if name in run.detection.detectors)
    if tied := ", ".join(name for name in scored if has_ties(run.scores(name))):
        summary.recommendation += f" KV heads that tie in {tied} are in a random order."
    summary.weights, summary.layers = _weight_sample(engine).tolist(), layers
    summary.settings = settings.model_dump(mode="json", exclude_unset=True)
    if settings.prompts:
        summary.settings["prompts"] = str(settings.prompts.resolve())
    space.tables.set_compression(accuracy, divergence)
    run.manifest.compression = summary
    space.save_results()
    return None


@contextmanager
def compressed(
    model: Any,
    source: str | os.PathLike[str] | CompressionResult,
    keep: float | None = None,
    bits: int | None = None,
) -> Iterator[Any]:
    """Within the block, the model's KV cache follows the plan of ``source``.

    ``source`` is a run, a DuoAttention folder, or what ``locos.compress`` returned. For a plan of
    your own, ``keep`` is the share of KV heads that keep their context, and ``bits`` is 8 or 4 to
    quantise it. The other heads hold only the first and the latest tokens.
    """
    inner = unwrap(model)
    require_uncompressed(inner)
    with python_call(), verified(model, decodes=False) as engine:
        structure = moved(engine.structure, engine.hook.model, inner)
        ranking, name = _ranking(source, engine), inner.name_or_path
        budget, cached = ranking.budget(structure.shape, keep, bits), checked_layers(engine)
    if name and ranking.model and PurePath(name).name != PurePath(ranking.model).name:
        warn(f"The ranking is that of {ranking.model}, not of {name}.")
    with Block(inner, structure, cached, budget).open():
        yield model


def _ranking(source: Any, engine: Engine) -> KVRanking:
    shape = engine.structure.shape
    if isinstance(source, CompressionResult):
        run = source._run
    elif not isinstance(source, str | os.PathLike):
        raise InputError("Give a run, a DuoAttention folder, or the result of locos.compress.")
    elif (Path(source) / MANIFEST).exists():
        run = Run.open(Path(source))
    else:
        return ranking_of_folder(Path(source), shape)
    ranking, model, study = ranking_of_run(run), run.manifest.model, run.manifest.compression
    if model.shape != shape:
        raise InputError(f"The ranking is for a model of {model.shape}, but this one has {shape}.")
    assert study is not None
    if study.weights:
        is_same = (
            relative_error(_weight_sample(engine), torch.tensor(study.weights)) < _SAME_WEIGHTS
        )
    elif str(engine.hook.model.dtype) == f"torch.{model.dtype}":
        is_same = weights_hash(engine.hook.model) == model.weights_hash
    else:  # An older run knows its weights only in its own dtype.
        return replace(ranking, model=model.name)
    if not is_same:
        raise InputError(
            f"The plan is for other weights, those of {model.name or 'another model'}. Make one "
            "for this model with `locos compress MODEL -o RUN`. To apply it untested, give the "
            "folder from `locos export RUN --format duoattention`."
        )
    return ranking


def _weight_sample(engine: Engine) -> torch.Tensor:
    """A few weights of every layer. Unlike a hash, they identify the model in any dtype."""
    structure, first = engine.structure, torch.tensor([0])
    rows = (structure.matrix(layer.output.module, first)[0] for layer in structure.layers)
    return torch.cat([row[:4].cpu() for row in rows])


def _continued(space: Workspace, asked: CompressSettings, reset: str) -> CompressSettings:
    """The options of the run's last study but for ``reset``, under those that are given now."""
    stored = migrate.compress_options(space.run.manifest) if space.found else {}
    given = asked.model_dump(exclude_unset=True)
    outdated = (
        ["max_kl", "hold"] if asked.shrink else ["shrink"] * ("max_kl" in given or "hold" in given)
    )
    if stored and space.source.rows:  # A detection on the user's rows has followed.
        outdated.append("length")
    flags = {option.name.replace("_", "-"): option for option in CompressSettings.options()}
    for flag in flags if reset == "all" else as_list(reset):
        if flag not in flags:
            raise InputError(f"--reset takes all, or some of {', '.join(flags)}; not {flag!r}.")
        outdated.append(flags[flag].name)
    settings = CompressSettings.of(**stored | dict.fromkeys(outdated) | given)
    kept = [
        _as_typed(flag, value)
        for flag, option in flags.items()
        if option.name not in given and (value := getattr(settings, option.name)) != option.default
    ]
    if kept and space.ranks.leads:
        note = f"Kept from the run: {' '.join(kept)}. To drop some, give --reset NAMES or all."
        print(printable(note), file=sys.stderr)
    # Code is never imported on a run folder's say-so.
    if "tasks" not in given and any(map(is_reference, settings.tasks)):
        raise InputError(
            f"The run's tasks import code. Give --tasks {','.join(settings.tasks)} again."
        )
    if "prompts" not in given and settings.prompts and not settings.prompts.exists():
        raise InputError(
            f"The run's prompts, {settings.prompts}, have moved. Give --prompts or --reset prompts."
        )
    return settings


def _as_typed(flag: str, value: Any) -> str:
    if flag == "field":
        return " ".join(f"--field {shlex.quote(each)}" for each in value)
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"--{flag}" if value is True else f"--{flag} {shlex.quote(text)}"


def _kv_rankings(
    space: Workspace, settings: CompressSettings, given: Mapping[str, list[Head]]
) -> dict[str, list[Head] | None]:
    """The rankings to test, as ``CompressionStudy.given`` has them."""
    run = space.found
    detectors = run.manifest.detection.detectors if run and run.manifest.detection else []
    found: dict[str, list[Head] | None] = {}
    for name in settings.heads or (FISHER, *rankers(detectors), *given, "random"):
        if name in (*OWN_RANKINGS, *given):
            found[name] = given.get(name)
        elif name in detectors:
            # Reuse an earlier study's order, so that ties are broken the same way.
            earlier = space.run.manifest.compression
            stored = earlier.rankings.get(name, []) if earlier else []
            found[name] = [*map(as_head, stored)] or ranked_kv_heads(space.run.scores(name))
        elif name == INTACT or not Path(name).exists():
            known = ", ".join([*OWN_RANKINGS, *detectors])
            raise InputError(f"--heads {name} is neither a file nor one of: {known}.")
        elif run or not space.read_only:
            shape = run.manifest.model.shape if run else space.load_engine().structure.shape
            found[name] = kv_order(read_heads(name, shape), shape)
        else:  # A dry run loads no model, so it does not know the KV heads.
            found[name] = []
    return found


def _kv_heads(name: str, ranking: Ranking, shape: Shape) -> list[Head]:
    if isinstance(ranking, Scores):
        if ranking._shape != shape:
            raise InputError(f"{name} is for a model of {ranking._shape}, but this has {shape}.")
        return ranked_kv_heads(ranking)
    heads = query_heads(ranking)
    for head in heads:
        shape.require(head)
    return kv_order(heads, shape)


def _as_file_or_rows(prompts: Any) -> Path | Rows | None:
    if prompts is None:
        return None
    if isinstance(prompts, str | os.PathLike):
        return Path(prompts)
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        return prompts
    return [{"prompt": each} if isinstance(each, str) else each for each in prompts]


# --- What --dry-run estimates ---

# A forward and a backward pass cost as much as this many forward ones.
_FISHER_PASSES = 3
# A guess at how many budgets the search tests on all trials.
_FINALISTS = 6


def _priced(
    planner: Planner,
    settings: CompressSettings,
    prompts: Prompts,
    given: Mapping[str, list[Head] | None],
    seed: int,
) -> Plan:
    found = planner.space.found
    journal = planner.space.journal if found else Journal()
    shape = found.manifest.model.shape if found else planner.cost.shape
    job, heads = fisher_job(prompts.calibration, settings), shape.kv.heads
    # Any order stands in for a ranking that is not known yet, and a usual head for its size.
    given = {
        n: random.Random(n).sample(heads, len(heads)) if h == [] else h for n, h in given.items()
    }
    scores, earlier = np.zeros(len(heads)), found and found.manifest.compression
    usual = {at: Cached(n, (128, 128), 2, None) for at, n in enumerate(shape.kv_heads) if n}
    if not (missing := job.missing(journal)):
        scores = np.mean([journal.get(key) for key in job.keys], axis=0)
    elif FISHER in given:
        _price_questions(planner, "calibration", prompts.calibration, missing, _FISHER_PASSES)
    layers = earlier.layers if earlier and earlier.layers else usual
    search = CompressionStudy(settings, prompts, given, shape, layers, seed, scores.tolist()).search

    def stored(job: Job) -> list[list[Any]]:
        if job.missing(journal):
            raise LookupError
        return [[journal.get(key + own) for key in job.keys] for own, _ in job.conditions]

    with suppress(LookupError):
        search.run(stored)
    undecided = search.undecided()
    finalists = len(undecided) if settings.budgets or settings.hold else _FINALISTS
    for name, task in prompts.tasks.items() if undecided else ():
        job, soon = budget_job([task], undecided), {*search.next_round(name)}
        missing = job.missing(journal)
        for condition in [*missing][finalists:]:
            missing[condition] &= soon
        if any(missing.values()):
            rereads = bool(settings.prefill_chunk)
            _price_questions(planner, f"compression, {name}", task, missing, rereads=rereads)
    return planner.plan()


def _price_questions(
    planner: Planner,
    name: str,
    task: Questions,
    missing: Mapping[str, set[int]],
    passes: int = 1,
    *,
    rereads: bool = False,
) -> None:
    """A context is read once, or again for each budget. The rest is read ``passes`` times each."""
    trials = [task.trials[i] for i in sorted(set[int]().union(*missing.values()))]
    runs = sum(map(len, missing.values())) / len(trials)
    reply = planner.reply_length(name.removeprefix("compression, "), task.rules)
    stage, cost = planner.add(name, trials, reply=reply), planner.cost
    rows = passes * sum(len(trial.tokens) - trial.context + reply.mean for trial in trials)
    tokens = round(runs * (rows + rereads * stage.computed_tokens))
    context = fmean(trial.context for trial in trials)
    stage.runs *= round(runs)
    stage.prompt_tokens *= round(runs)
    stage.computed_tokens += tokens
    stage.seconds += tokens * (cost.seconds_per_token + context * cost.seconds_per_token_pair)
