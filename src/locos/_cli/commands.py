"""The subcommands, except cite and explain. Each calls its job and prints the result.

Jobs are imported inside the commands, so that --help loads neither torch nor numpy.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from locos._cli import options as o
from locos._errors import InputError, UnsupportedModelError
from locos._options import (
    AblateSettings,
    CompareSettings,
    CompressSettings,
    DetectSettings,
    ExportSettings,
    Options,
)

if TYPE_CHECKING:
    from locos._model.checks import Check
    from locos._model.engine import Engine
    from locos._run.dry_run import Plan
    from locos._run.workspace import Workspace

RunOut = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="RUN", help="The run folder; an unfinished one resumes."
    ),
]
Preset = Annotated[
    str | None,
    typer.Option(
        help="quick (minutes), standard, paper, paper-short or paper-small. Options override it."
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print trials, tokens, memory and time; run nothing.")
]
# In a study, --trials belongs to detection, so the ablation's gets another flag.
_STUDY_ABLATION = [
    replace(option, flag="--ablation-trials") if option.name == "trials" else option
    for option in AblateSettings.options(without="lengths,seed,serve")
]


@o.with_flags
def detect(
    model: o.Model,
    output: RunOut,
    options: Annotated[Options, DetectSettings.options()],
    loading: o.NamedModel,
    preset: Preset = None,
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Score every attention head of a model."""
    from locos._detect.job import read_request, run_detection
    from locos._report import terminal

    with _opened(output, loading, dry_run, model) as space:
        request = read_request(space.found, options, preset, on_gpu=space.model.is_on_gpu)
        plan = run_detection(space, *request)
        _show(space, plan, terminal.detection_summary, as_json)


@o.with_flags
def ablate(
    run: o.RunIn,
    options: Annotated[Options, AblateSettings.options(without="lengths,seed")],
    probes: Annotated[
        Options, [x for x in DetectSettings.options() if x.name == "ablation_lengths"]
    ],
    loading: o.RunModel,
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Ablate a run's heads on held-out probes, beside controls."""
    settings, lengths = AblateSettings.of(**options), DetectSettings.of(**probes).ablation_lengths
    from locos._ablate.job import run_ablation
    from locos._detect.job import add_lengths
    from locos._report import terminal

    with _opened(run, loading, dry_run) as space:
        if lengths:
            add_lengths(space, lengths)
        result: Any = run_ablation(space, settings)
        _show(space, result, lambda run: terminal.ablation_summary(run, result), as_json)


@o.with_flags
def study(
    model: o.Model,
    output: RunOut,
    detection: Annotated[Options, DetectSettings.options()],
    ablation: Annotated[Options, _STUDY_ABLATION],
    loading: o.NamedModel,
    preset: Preset = "quick",
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Local copies of data sets, in the subfolders nolima, niah, popqa, musique "
            "and babilong.",
        ),
    ] = None,
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Detect, ablate and report, in one go."""
    from locos._report import terminal
    from locos._study import run_study

    with _opened(output, loading, dry_run, model) as space:
        plan = run_study(space, preset, detection, ablation, data)
        _show(space, plan, terminal.summary, as_json, report=True)


@o.with_flags
def compress(
    target: Annotated[
        str, typer.Argument(metavar="MODEL|RUN", help="A model, with -o; or a run folder.")
    ],
    options: Annotated[Options, CompressSettings.options()],
    loading: o.AnyModel,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="RUN", help="The run folder for MODEL.")
    ] = None,
    reset: Annotated[
        str, typer.Option(help="Options not to keep from the run, such as hold,bits; or all.")
    ] = "",
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Find the KV heads that need the whole context, and recommend a smaller cache."""
    from locos._run.folder import MANIFEST

    is_run = (Path(target) / MANIFEST).exists()
    if is_run and (output or "revision" in loading or "dtype" in loading):
        raise InputError(f"{target} is a run, so leave out -o, --revision and --dtype.")
    if not is_run and ("name" in loading or not output):
        raise InputError(
            f"{target} is not a run folder. For a model, write `locos compress MODEL -o RUN`."
        )
    settings, model = CompressSettings.of(**options), None if is_run else target
    from locos._cache.job import run_compression
    from locos._report import terminal

    with _opened(output or Path(target), loading, dry_run, model, needs_scores=False) as space:
        plan = run_compression(space, settings, reset=reset)
        _show(space, plan, terminal.compression_summary, as_json)


@o.with_flags
def compare(
    run: o.RunIn,
    target: Annotated[
        str,
        typer.Argument(metavar="MODEL|RUN2", help="The changed model or an adapter; or its run."),
    ],
    options: Annotated[Options, CompareSettings.options()],
    loading: o.NamedModel,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="RUN2", help="Keep MODEL's run here.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Test whether a change to a run's model damaged retrieval. If so, exit with status 3."""
    from locos._compare import regression_between, repeat_run
    from locos._report import terminal
    from locos._run.folder import MANIFEST, Run

    max_drop, before = CompareSettings.of(**options).max_drop, Run.open(run)
    before.require_scores()
    with TemporaryDirectory() as scratch:
        if (Path(target) / MANIFEST).exists():
            if output or loading:
                raise InputError(f"{target} is a run, so leave out -o and the model's options.")
            after = Run.open(Path(target))
        else:
            if output and output.resolve().is_relative_to(run.resolve()):
                raise InputError(f"-o {output} would change {run}. Choose a folder outside it.")
            if not output and "TORCHELASTIC_RUN_ID" in os.environ:
                raise InputError("Under torchrun, give -o: the processes share that folder.")
            # Unless another precision is the change to be tested, it must not be part of it.
            loading = {"dtype": before.manifest.model.dtype, **loading}
            with _opened(output or Path(scratch, "changed"), loading, False, target) as space:
                repeat_run(space, before)
                if not space.ranks.leads:
                    return
                terminal.update_report(space.run)
                after = space.run
        found = regression_between(before, after, max_drop)
        print(terminal.regression_json(found) if as_json else terminal.regression_summary(found))
    if found.conclusion[0] == "damaged":
        raise typer.Exit(3)


@contextmanager
def _opened(
    run: Path, loading: Options, dry_run: bool, model: str | None = None, needs_scores: bool = True
) -> Iterator["Workspace"]:
    """Open the run folder for a job. Without ``model``, the run must exist and names the model."""
    from locos._run.workspace import workspace

    loading = loading if model is None else {**loading, "name": model}
    with workspace(
        run, loading, read_only=dry_run, model_of_run=model is None, needs_scores=needs_scores
    ) as space:
        space.command = _command_line(run)
        yield space


def _command_line(run: Path) -> list[str]:
    """This command as run.json records it, with RUN for the folder's path, which may change."""
    from locos._run.records import without_server

    words = without_server([word for word in sys.argv[1:] if word not in ("--json", "--debug")])
    for at, word in enumerate(words):
        if word in (f"--output={run}", f"-o{run}"):
            words[at : at + 1] = ["-o", "RUN"]
            break
        # In detect and study, the positional argument is the model and never the run.
        may_be_run = words[at - 1] in ("-o", "--output") or words[0] not in ("detect", "study")
        if at > 0 and may_be_run and Path(word) == run:
            words[at] = "RUN"
            break
    return ["locos", *words]


def _show(
    space: "Workspace", plan: Any, summary: Callable[..., str], as_json: bool, report: bool = False
) -> None:
    """Print a dry run's plan, or else update the report and print the results."""
    from locos._report import terminal

    if space.read_only:
        print(json.dumps(asdict(plan)) if as_json else _plan_text(plan))
    elif space.ranks.leads:
        terminal.update_report(space.run, create=report)
        print(json.dumps(terminal.as_json(space.run)) if as_json else summary(space.run))


def _plan_text(plan: "Plan") -> str:
    from locos._report.formatting import printable

    if not plan.stages:
        return "Nothing is left to compute: the run has all of it."
    width = max(len(stage.name) for stage in plan.stages) + 1

    def line(name: str, trials: str, runs: str, prompt: str, computed: str, time: object) -> str:
        sizes = f"{trials:>8}{runs:>6}{prompt:>16}{computed:>14}"
        return printable(f"{name:<{width}}{sizes}{time!s:>19}")

    lines = [line("stage", "trials", "runs", "prompt tokens", "computed", "time")]
    for stage in plan.stages:
        counts = stage.trials, stage.runs, stage.prompt_tokens, stage.computed_tokens
        trials, runs, prompt, computed = (f"{count:,}" for count in counts)
        time = timedelta(seconds=round(stage.seconds))
        lines.append(line(stage.name, trials, runs, prompt, computed, time))
    total = timedelta(seconds=round(sum(stage.seconds for stage in plan.stages)))
    weights, cache = plan.weight_bytes / 2**30, plan.cache_bytes / 2**30
    memory = f"Memory: {weights:.2f} GiB of weights and {cache:.2f} GiB of KV cache."
    return "\n".join([*lines, memory, f"Estimated time: {total}, downloads aside."])


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PAGE",
            help="The page to write.",
            show_default="RUN/report.html; for several, comparison.html in the first",
        ),
    ] = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write the paper's figures, and more, as files."),
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write the results as one HTML page that needs no network."""
    from locos._report import terminal
    from locos._report.figures import write_figures
    from locos._report.formatting import count, printable
    from locos._report.page import write_report
    from locos._run.folder import Run
    from locos._run.outputs import is_page, require_replaceable

    opened = [Run.open(path) for path in runs]
    page = output or runs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    own_page = runs[0].resolve() / "report.html" if len(runs) == 1 else None
    require_replaceable(page, is_page, overwrite, runs, own=own_page)
    files = write_figures(opened, figures, overwrite, page) if figures else []
    write_report(opened, page)
    if as_json:
        results = {"runs": list(map(terminal.as_json, opened))}
        between = {"comparison": terminal.comparison_json(opened)} if len(runs) > 1 else {}
        written = {"page": str(page), "figures": list(map(str, files))}
        typer.echo(json.dumps({**written, **results, **between}))
        return
    for text in filter(None, [terminal.comparison_summary(opened), *map(terminal.summary, opened)]):
        typer.echo(text + "\n")
    typer.echo(printable(f"Report: {page}"))
    if figures:
        typer.echo(printable(f"Figures: {count(len(files), 'file')} in {figures}"))


@o.with_flags
def export(
    run: o.RunIn,
    format: Annotated[
        str,
        typer.Option(
            help="csv, retrieval-head, headkv, duoattention, kvpress, qrhead, compresskv, core, "
            "locos-json, or checkpoint: the model with the heads ablated in its weights."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A file; a folder for duoattention, kvpress and checkpoint."
        ),
    ],
    options: Annotated[Options, ExportSettings.options()],
    loading: o.RunModel,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write a run's heads in the format that another tool reads."""
    from locos._export.job import Checkpoint, run_export
    from locos._export.kv_heads import KV_FORMATS, SAVES_NOTHING
    from locos._run.folder import Run

    settings = ExportSettings.of(**options)
    result = run_export(Run.open(run), format, output, settings, loading, overwrite)
    names = [str(head) for head in result.selected]
    first_ten = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
    if as_json:
        print(
            json.dumps({"path": str(output), "format": format, **vars(result), "selected": names})
        )
    elif isinstance(result, Checkpoint):
        print(f"Wrote {typer.format_filename(output)} as a checkpoint.")
        print(f"{len(names)} heads are ablated by {result.mode}: {first_ten}")
        if result.added_biases:
            print("A mean needs a bias, so attention_bias is now true in its config.")
    else:
        unit = "KV heads" if format in KV_FORMATS else "heads"
        unit += f" (the {result.reducer} of their query heads)" if result.reducer else ""
        print(f"Wrote {typer.format_filename(output)} as {format}.")
        if not result.advice.startswith(SAVES_NOTHING):
            print(f"{len(names)} of {result.total} {unit} by {result.detector}: {first_ten}")
        print(result.advice)


@o.with_flags
def check(model: o.Model, loading: o.NamedModel, as_json: o.Json = False) -> None:
    """Show a model's parts as found, and verify that it is measured correctly."""
    from locos._model.checks import verified
    from locos._model.loading import Source, quieten

    quieten()
    loaded = Source(model, **loading).model()
    checks: list[Check] = []
    found: dict[str, str] = {}
    try:
        with verified(loaded, thorough=True, report=checks.append) as engine:
            found = _describe_model(engine)
    finally:
        # Print the checks so far even if one fails. Its error still goes to stderr.
        if as_json:
            rows = [
                {"name": c.name, "passed": c.passed, "error": c.error, "tolerance": c.tolerance}
                for c in checks
            ]
            print(json.dumps({"passed": bool(found), "found": found, "checks": rows}))
        else:
            _print_checks(found, checks)


def _print_checks(found: dict[str, str], checks: list["Check"]) -> None:
    for name, value in found.items():
        print(f"{name:<20}{value}")
    if found:
        print()
    for each in checks:
        verdict = "ok" if each.passed else "FAILED"
        print(f"{verdict:<8}{each.name:<44}error {each.error:.1e}, limit {each.tolerance:g}")


def _describe_model(engine: "Engine") -> dict[str, str]:
    from locos._model.gradients import gradient_fault

    model, structure = engine.hook.model, engine.structure
    names = {module: name for name, module in model.named_modules()}
    first = structure.layers[0]
    features = Counter(feature for layer in structure.layers for feature in layer.features)
    found = [f"{name} ({n} layers)" for name, n in features.items()]
    if structure.ending.merges_streams:
        found.append("several residual streams")
    if engine.rereads:
        found.append("no usable cache, so every token rereads its text")
    shortcuts = {"shared cache": engine.shares_cache, "layer reuse": engine.reuses_layers}
    try:
        _ = engine.direct_path
        exact = "available"
    except UnsupportedModelError as error:
        exact = str(error)
    return {
        "architecture": f"{type(model).__name__}, {model.dtype}, on {engine.hook.device}",
        "heads": str(structure.shape),
        "attention": f"{names[first.attention]} ({'fused' if engine.hook.fused else 'eager'})",
        "query": names[first.query.module] if first.query else "not separable: output modes only",
        "output projection": names[first.output.module],
        "final norm": names[structure.ending.norm] if structure.ending.norm else "none",
        "unembedding": names[structure.unembedding],
        "features": ", ".join(found) or "none",
        "shortcuts": ", ".join(name for name, on in shortcuts.items() if on) or "none",
        "locos-exact": exact,
        "gradients": gradient_fault(engine) or "verified",
    }
