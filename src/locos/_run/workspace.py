"""What a command works on: a run, its journal and a model that is loaded on demand.

On the command line the run is a folder. From Python the model is already loaded, and the run is in
memory unless ``out`` names a folder. Under --dry-run the workspace is read-only, and a ``Planner``
prices the work instead.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._model.checks import context_limit, verified
from locos._model.engine import Engine
from locos._model.loading import Source, free_weights, quieten
from locos._model.replica import unhashed_change
from locos._model.structure import unwrap
from locos._options import Options
from locos._progress import Progress, silent, visible
from locos._run import provenance
from locos._run.analysis import ablation_warnings
from locos._run.folder import MANIFEST, Run
from locos._run.journal import Journal, Tables, content_key
from locos._run.outputs import locked_run
from locos._run.provenance import require_same, require_same_model
from locos._run.records import ModelInfo
from locos._run.runner import Ranks, Runner, joined
from locos._run.sources import ProbeSource, stored_source
from locos._text.batching import BatchLimits
from locos._text.encoding import Encoder


@dataclass
class Workspace:
    # Where to load the model from. ``weights`` is the loaded model.
    model: Source
    # Closed when the job ends.
    stack: ExitStack
    # None for a run in memory.
    folder: Path | None = None
    # The run. For a new one, None until ``begin_run``, so that a refused command writes nothing.
    found: Run | None = None
    # The folder is neither locked nor changed. Jobs that would add to the run return a ``Plan``.
    read_only: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = silent
    journal: Journal = field(default_factory=Journal)
    # The command line, as the run records it.
    command: list[str] = field(default_factory=list)
    # The model's name came from run.json, so the path may be out of date.
    model_of_run: bool = False
    # Passed in from Python. On the command line, None until loaded.
    weights: Any = None
    tokenizer: Any = None
    _engine: Engine | None = None
    _info: ModelInfo | None = None
    _runner: Runner | None = None
    _engine_stack: ExitStack = field(default_factory=ExitStack)

    @property
    def run(self) -> Run:
        assert self.found is not None
        return self.found

    @property
    def writes(self) -> bool:
        return self.ranks.leads and not self.read_only

    @property
    def tables(self) -> Tables:
        return Tables(self.journal)

    @cached_property
    def source(self) -> ProbeSource:
        """The run's own probes."""
        source = stored_source(self.run)
        require_same(self.run, {"data": self.run.manifest.data_hash}, {"data": source.hash})
        return source

    # Loading is lazy and cached, so that cheap checks can fail before the weights are read.

    def load_tokenizer(self) -> Any:
        try:
            self.tokenizer = self.model.tokenizer() if self.tokenizer is None else self.tokenizer
        except InputError as error:
            if not self.model_of_run:
                raise
            raise InputError(
                f"{error}\nIf the run's model has moved, give it as --model."
            ) from error
        return self.tokenizer

    def encoder(self, *, thinks: bool) -> Encoder:
        tokenizer, config = self.load_tokenizer(), self.weights is None and self.model.config()
        # An adapter has no config of its own, so its limit is known only once it is loaded.
        limit = context_limit(config or self.load_engine().hook.model.config)
        return Encoder(tokenizer, thinks, limit)

    def load_engine(self) -> Engine:
        if self._engine is None:
            self.weights = self.model.model() if self.weights is None else self.weights
            stack = self.stack.enter_context(self._engine_stack)
            self._engine = stack.enter_context(verified(self.weights))
        return self._engine

    def identify_model(self) -> ModelInfo:
        """Describe and hash the model. Raises if an existing run was made with another."""
        if self._info is None:
            engine, tokenizer = self.load_engine(), self.load_tokenizer()
            self._info = provenance.model_info(
                self.model, engine, tokenizer, hashed=bool(self.folder)
            )
            if self.found is not None:
                require_same_model(self.found, self._info)
        return self._info

    def load_runner(self) -> Runner:
        if self._runner is not None:
            return self._runner
        if self.found is not None:
            self.identify_model()
        engine, ranks = self.load_engine(), self.ranks
        runner = Runner.of(engine, self.load_tokenizer(), self.progress if ranks.leads else silent)
        # All ranks must form the same batches, so they use the smallest limits.
        all_limits = ranks.gather(" ".join(map(str, runner.limits)).encode())
        engine.limits = limits = min(BatchLimits(*map(int, sent.split())) for sent in all_limits)
        self._runner = replace(runner, journal=self.journal, ranks=ranks, limits=limits)
        if self.found is not None and not self.read_only:
            provenance.warn_of_other_versions(self.run)
        return self._runner

    def unload(self) -> None:
        """Free the model's memory. If it is needed again, it is reloaded and hashed again."""
        models = self.load_engine().hook.model, self.weights
        self._engine_stack.close()
        self.weights = self._engine = self._info = self._runner = None
        free_weights(*models)

    def begin_run(self, source: ProbeSource, *, only_compress: bool = False) -> None:
        self.found = Run(self.folder, provenance.new_manifest(source, self.identify_model()))
        self.found.manifest.only_compress = only_compress
        self.save_manifest()
        if self.folder:
            self.journal = shared_journal(self.folder / "work", self.ranks)

    def open_journal(self) -> None:
        """Of a run that exists."""
        self.journal = shared_journal(self.run.path / "work", self.ranks, read_only=self.read_only)
        self.tables.recover(self.run, writes=self.writes)
        self.ranks.wait()

    def save_manifest(self) -> None:
        """Rank 0 saves its manifest and broadcasts it to the others."""
        run = self.run
        if self.writes:
            run.save_manifest()
        of_rank_0, *_ = self.ranks.gather(run.manifest.model_dump_json().encode())
        if not self.ranks.leads:
            run.manifest = run.manifest.model_validate_json(of_rank_0)

    def save_results(self) -> None:
        """Write the result files from the journal, and record the command."""
        run, command = self.run, self.command
        if self.writes:
            self.tables.write_files(run)
            if run.manifest.detection:
                warnings = ablation_warnings(run, holds_out=self.source.holds_out)
                run.manifest.ablation_warnings = list(warnings)
        # Replaying the commands must rebuild the run, so record a repeat if it changed anything.
        described = run.manifest.model_dump(mode="json", exclude={"commands", "state"})
        state, commands = content_key(described, self.tables.hash()), run.manifest.commands
        if command not in commands or (state != run.manifest.state and command != commands[-1]):
            commands.append(command)
        run.manifest.state = state
        self.save_manifest()


@contextmanager
def in_memory(
    model: Any,
    tokenizer: Any,
    progress: bool = False,
    out: str | os.PathLike[str] | None = None,
    call: str = "",
) -> Iterator[Workspace]:
    """The workspace for a call from Python. A run in ``out`` records the name of the ``call``."""
    name = getattr(inner := unwrap(model), "name_or_path", None) or ""
    with ExitStack() as stack:
        source, shown = Source(name), visible if progress else silent
        space = Workspace(source, stack, progress=shown, weights=model, tokenizer=tokenizer)
        if out is not None:
            if change := unhashed_change(inner):
                raise InputError(
                    f"out= cannot be used {change}. A run knows its model by the weights and the "
                    "config, so it would pass these results off as the unchanged model's."
                )
            # The stand-in for a name is no valid Hub id, so it can never load another model.
            revision = getattr(inner.config, "_commit_hash", None)
            space.model = Source(name or "unnamed model", revision)
            space.folder, space.command = Path(out).expanduser().absolute(), [call]
            stack.enter_context(locked_run(space.folder))
            if (space.folder / MANIFEST).exists():
                space.found = Run.open(space.folder)
                space.identify_model()
                space.open_journal()
        yield space


@contextmanager
def workspace(
    path: Path,
    loading: Options,
    *,
    read_only: bool = False,
    model_of_run: bool = True,
    needs_scores: bool = True,
) -> Iterator[Workspace]:
    """The workspace of a run folder, which rank 0 locks on behalf of all ranks.

    ``loading`` holds the ``ModelSettings`` that the user gave. With ``model_of_run``, the run must
    exist, and it supplies the others.
    """
    quieten()
    if model_of_run:
        run = Run.open(path)
        if needs_scores or (run.manifest.detection is None and not run.is_only_compressed):
            run.require_scores()
    with ExitStack() as stack:
        ranks = Ranks() if read_only else stack.enter_context(joined())
        if ranks.leads and not read_only:
            stack.enter_context(locked_run(path))
        ranks.wait()
        if not (read_only or path.is_dir()):
            raise InputError(f"This machine does not see {path}. Use a shared file system.")
        found = Run.open(path) if (path / MANIFEST).exists() else None
        ranks.wait()
        model = _model_of(found if model_of_run else None, loading)
        space = Workspace(model, stack, path, found, read_only, ranks, visible)
        space.model_of_run = model_of_run
        if found is not None:
            space.open_journal()
        yield space


@contextmanager
def model_or_run(target: str, loading: Options) -> Iterator[Workspace]:
    """A read-only workspace, for a command whose target is either a model or a run folder."""
    quieten()
    path = Path(target)
    found = Run.open(path) if (path / MANIFEST).is_file() else None
    model = _model_of(found, loading if found else {"name": target, **loading})
    with ExitStack() as stack:
        ranks = stack.enter_context(joined())
        yield Workspace(model, stack, path, found, True, ranks, visible, model_of_run=bool(found))


def shared_journal(folder: Path, ranks: Ranks, *, read_only: bool = False) -> Journal:
    """Rank 0 opens it first and merges leftover logs, so all ranks start with the same records."""
    first = Journal(folder, read_only=read_only) if ranks.leads else None
    ranks.wait()
    return first or Journal(folder, ranks.rank)


def _model_of(run: Run | None, loading: Options) -> Source:
    """The model to load. Options that the command leaves out come from the run."""
    if run is None:
        return Source(**loading)
    # trust_remote_code is never taken from the folder: only this command's flag can enable it.
    stored = run.manifest.model
    revision = None if "name" in loading else stored.revision
    return replace(Source(stored.name, revision, dtype=stored.dtype), **loading)
