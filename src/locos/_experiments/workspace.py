"""A run folder that a command holds. Its tokenizer and model are loaded when first needed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._experiments import provenance
from locos._experiments.ranks import Ranks, joined
from locos._experiments.runner import Runner
from locos._experiments.sources import ProbeSource, stored_source
from locos._model.checks import context_limit, verified
from locos._model.engine import Engine
from locos._model.loading import Source, free_weights
from locos._progress import Progress, silent
from locos._run.claiming import claimed, require_same, require_same_model
from locos._run.folder import MANIFEST, Run
from locos._run.journal import Journal
from locos._run.records import ModelInfo
from locos._run.tables import Tables
from locos._trials.encoding import Encoder
from locos._trials.packing import BatchLimits


@dataclass
class Workspace:
    path: Path
    # None until a new run has passed all that can refuse it.
    found: Run | None
    # What the command says of the model. A run's own model stands in for what it leaves out.
    loading: Mapping[str, Any]
    stack: ExitStack
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = silent
    # As for a dry run: the folder is not claimed, and nothing in it changes.
    read_only: bool = False
    # False where the command names its model in full, as detect does.
    model_of_run: bool = True
    _tapping: ExitStack = field(default_factory=ExitStack, init=False)

    @property
    def run(self) -> Run:
        return self.found or Run.open(self.path)

    @property
    def writes(self) -> bool:
        return self.ranks.leads and not self.read_only

    @cached_property
    def model(self) -> Source:
        given = {name: value for name, value in self.loading.items() if value}
        if not self.model_of_run:
            return Source(**given)
        # Remote code is never run on a folder's say-so: only this command's flag allows it.
        stored = self.run.manifest.model
        revision = None if "name" in given else stored.revision
        return replace(Source(stored.name, revision, dtype=stored.dtype), **given)

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return self.model.tokenizer()
        except InputError as error:
            moved = "\nIf the run's model has moved, give it as --model." * self.model_of_run
            raise InputError(f"{error}{moved}") from error

    def encoder(self, *, thinks: bool) -> Encoder:
        # An adapter has no config of its own, so its limit is known only once it is loaded.
        tokenizer, config = self.tokenizer, self.model.config() or self.engine.tap.model.config
        return Encoder(tokenizer, thinks, context_limit(config))

    @cached_property
    def engine(self) -> Engine:
        return self.stack.enter_context(self._tapping).enter_context(verified(self._loaded))

    @cached_property
    def _loaded(self) -> Any:
        return self.model.model()

    def unload(self) -> None:
        """Give up the model and its memory. When next needed, it is loaded and identified anew."""
        models = self.engine.tap.model, self._loaded
        self._tapping.close()
        for name in ("_loaded", "engine", "model_info", "runner"):
            vars(self).pop(name, None)
        free_weights(*models)

    @cached_property
    def model_info(self) -> ModelInfo:
        """The loaded model's identity. If the folder holds a run, that must be its model."""
        info = provenance.model_info(self.model, self.engine, self.tokenizer)
        if self.found is not None:
            require_same_model(self.found, info)
        return info

    @cached_property
    def source(self) -> ProbeSource:
        """The run's own probes."""
        source = stored_source(self.run)
        require_same(self.run, {"data": self.run.manifest.data_hash}, {"data": source.hash})
        return source

    @cached_property
    def journal(self) -> Journal:
        return shared_journal(self.path / "work", self.ranks, read_only=self.read_only)

    @cached_property
    def tables(self) -> Tables:
        journal = self.journal
        tables = Tables(self.run, journal, writes=self.writes)
        self.ranks.wait()
        return tables

    @cached_property
    def runner(self) -> Runner:
        _ = self.model_info
        provenance.warn_of_other_versions(self.run)
        runner = self.runner_on(self.journal)
        if self.run.settings.format_1:
            provenance.check_format_1(self.run, runner, self.source)
        return runner

    def runner_on(self, journal: Journal) -> Runner:
        runner = Runner.of(
            self.engine, self.tokenizer, self.progress if self.ranks.leads else silent
        )
        # All processes must make the same packs.
        rooms = self.ranks.gather(" ".join(map(str, runner.room)).encode())
        room = min(BatchLimits(*map(int, sent.split())) for sent in rooms)
        self.engine.room = room
        return replace(runner, journal=journal, ranks=self.ranks, room=room)

    def save_manifest(self) -> None:
        """Afterwards every process sees the run as the leader left it."""
        run = self.run
        if self.writes:
            run.save_manifest()
        leaders, *_ = self.ranks.gather(run.manifest.model_dump_json().encode())
        if not self.ranks.leads:
            run.manifest = run.manifest.model_validate_json(leaders)


def shared_journal(folder: Path, ranks: Ranks, *, read_only: bool = False) -> Journal:
    """All processes start from the same records: the leader's first takes in the others'."""
    first = Journal(folder, read_only=read_only) if ranks.leads else None
    ranks.wait()
    return first or Journal(folder, ranks.rank)


def model_or_run(target: str, loading: Mapping[str, Any], stack: ExitStack) -> Workspace:
    """For a command that takes either, and changes no run."""
    found = Run.open(Path(target)) if (Path(target) / MANIFEST).is_file() else None
    given = loading if found else {**loading, "name": loading["name"] or target}
    return Workspace(Path(target), found, given, stack, read_only=True, model_of_run=bool(found))


@contextmanager
def workspace(
    path: Path,
    loading: Mapping[str, Any],
    progress: Progress = silent,
    *,
    read_only: bool = False,
    model_of_run: bool = True,
    needs_scores: bool = True,
) -> Iterator[Workspace]:
    """The folder, claimed by the leader for all processes."""
    if model_of_run:
        run = Run.open(path)
        if needs_scores or (run.manifest.detection is None and not run.is_only_compressed):
            run.require_scores()
    with ExitStack() as stack:
        ranks = Ranks() if read_only else stack.enter_context(joined())
        stack.enter_context(claimed(path) if ranks.leads and not read_only else nullcontext())
        ranks.wait()
        if not (read_only or path.is_dir()):
            raise InputError(f"This machine does not see {path}. Use a shared file system.")
        found = Run.open(path) if (path / MANIFEST).exists() else None
        ranks.wait()
        yield Workspace(path, found, loading, stack, ranks, progress, read_only, model_of_run)
