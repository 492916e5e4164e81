"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from locos._detector_names import Detector


def _option(panel: str, help: str, *names: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=default, **more)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a local folder.")]
RunIn = Annotated[Path, typer.Argument(metavar="RUN", help="A folder made by `locos detect`.")]
RunOut = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="RUN", help="The run folder; an unfinished one resumes."
    ),
]
Preset = Annotated[
    str | None,
    typer.Option(help="quick (minutes on a laptop), standard or paper. Other options override it."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print trials, tokens, memory and time; run nothing.")
]

MovedModel = Annotated[
    str | None, _option("Model", "Where the run's model is now, if it has moved.", "--model")
]
Device = Annotated[
    str | None,
    _option("Model", "cpu, cuda, cuda:N, mps, or auto to spread it.", default="the best"),
]
Dtype = Annotated[
    str | None, _option("Model", "float32, bfloat16, float16 or auto.", default="suits the device")
]
Revision = Annotated[str | None, _option("Model", "A Hub branch, tag or commit.")]
Trust = Annotated[
    bool, _option("Model", "Run code that comes with the model.", "--trust-remote-code")
]
Thinking = Annotated[
    bool, _option("Model", "Let it think; only the answer after that counts.", "--thinking")
]
MaxNewTokens = Annotated[
    int | None, _option("Model", "The longest answer.", default="50; built-in probes, 10")
]

Probes = Annotated[
    str | None,
    _option(
        "Probes",
        "builtin, nolima, niah (each also as NAME=PATH), or a JSON Lines, JSON, CSV or TSV file. "
        "Further sets follow after commas.",
        default="builtin",
    ),
]
Lengths = Annotated[str | None, _option("Probes", "Prompt lengths in tokens: 256,1024.")]
AblationLengths = Annotated[
    str | None, _option("Probes", "Those of the held-out probes.", default="the same")
]
Depths = Annotated[int | None, _option("Probes", "Depths of a nolima or niah grid.", default="10")]
Names = Annotated[int | None, _option("Probes", "Names for each NoLiMa needle.", default="3")]
Needles = Annotated[
    int | None, _option("Probes", "Needles in a built-in context.", default="4; 8 from 500 tokens")
]
Holdout = Annotated[
    float | None, _option("Probes", "The share kept for ablation; 0 for none.", default="0.4")
]
Seed = Annotated[int | None, _option("Probes", "Seeds probes, splits and intervals.", default="0")]
Filler = Annotated[Path | None, _option("Probes", "Your own filler: a text file or a folder.")]
Kinds = Annotated[str | None, _option("Probes", "what, who, or what,who.", default="a pilot picks")]
Level = Annotated[str | None, _option("Probes", "easy or hard.", default="a pilot picks")]

Detectors = Annotated[
    str | None,
    _option(
        "Detection",
        f"Some of {', '.join(get_args(Detector))}; or all, for those that share one pass.",
        default="locos,attention,dla,wu",
    ),
]
Trials = Annotated[
    int | None,
    _option("Detection", "How many detection trials.", default="until the ranking is stable"),
]
Forced = Annotated[
    bool, _option("Detection", "Supply the gold answer and apply no gate.", "--forced")
]
Lens = Annotated[Path | None, _option("Detection", "A tuned lens, for locos-lens.")]

Heads = Annotated[
    str | None,
    _option(
        "Ablation",
        "Detectors, bottom, random, layer-random, consensus, or head files.",
        default="locos,wu,bottom,random,layer-random",
    ),
]
K = Annotated[str | None, _option("Ablation", "How many heads: 5,20.")]
Mode = Annotated[
    str | None,
    _option(
        "Ablation", "query-mean, query-zero, output-mean or output-zero.", default="query-mean"
    ),
]
Scope = Annotated[
    str | None, _option("Ablation", "all (prefill and decode), or decode.", default="all")
]
Tasks = Annotated[
    str | None,
    _option(
        "Ablation",
        "probes, probes:literal, text, cities, popqa, arithmetic, musique, babilong, nolima, niah, "
        "or probe files.",
        default="probes",
    ),
]
Temperature = Annotated[
    float | None, _option("Ablation", "Sample on musique, babilong and files.", default="greedy")
]
TopP = Annotated[float | None, _option("Ablation", "The nucleus to sample from.", default="1")]
Seeds = Annotated[int | None, _option("Ablation", "How many sampled runs.", default="3")]
HeldOutTrials = Annotated[int | None, _option("Ablation", "How many held-out trials.")]
Draws = Annotated[int | None, _option("Ablation", "Draws of each random control.")]
RawQuery = Annotated[
    bool,
    _option("Ablation", "Replace q_proj even where that moves other heads (OLMo).", "--raw-query"),
]
