"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from locos._detectors import DEFAULT_DETECTORS, DETECTORS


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
    typer.Option(
        help="quick (minutes), standard, paper or paper-short. Other options override it."
    ),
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

Encoding = Annotated[
    str | None, _option("Your files", "Such as cp1250, if it is not Unicode.", default="detected")
]
Mode = Annotated[
    str | None,
    _option(
        "Ablation", "query-mean, query-zero, output-mean or output-zero.", default="query-mean"
    ),
]
HeldOutTrials = Annotated[
    int | None, _option("Ablation", "How many held-out trials.", default="as many as the run has")
]
Serve = Annotated[
    str | None,
    _option(
        "Ablation",
        "Let a server write the replies: 'vllm serve {model} --port {port}'.",
        metavar="COMMAND",
    ),
]
RawQuery = Annotated[
    bool,
    _option("Ablation", "Replace q_proj even where that moves other heads (OLMo).", "--raw-query"),
]

_probes, _detection = partial(_option, "Probes"), partial(_option, "Detection")
_ablation, _files = partial(_option, "Ablation"), partial(_option, "Your files")
_compression = partial(_option, "Compression")


@dataclass
class Loading:
    revision: Revision = None
    device: Device = None
    dtype: Dtype = None
    trust_remote_code: Trust = False


@dataclass
class Reloading:
    model: MovedModel = None
    device: Device = None
    trust_remote_code: Trust = False

    def changes(self) -> dict[str, Any]:
        return {
            "name": self.model,
            "device": self.device,
            "trust_remote_code": self.trust_remote_code,
        }


@dataclass
class Answering:
    thinking: Thinking = False
    max_new_tokens: MaxNewTokens = None


@dataclass
class Files:
    field: Annotated[
        list[str] | None, _files("The file's name for a field: answer=sub_answer. Repeatable.")
    ] = None
    encoding: Encoding = None
    skip_bad_rows: Annotated[
        bool, _files("Leave out the rows that cannot be read, and list them.", "--skip-bad-rows")
    ] = False


@dataclass
class DetectionOptions:
    probes: Annotated[
        str | None,
        _probes(
            "builtin, nolima, niah (each also as NAME=PATH), or a file: JSON Lines, JSON, CSV, "
            "TSV, parquet or xlsx. Further sets follow after commas.",
            default="builtin",
        ),
    ] = None
    detectors: Annotated[
        str | None,
        _detection(
            f"Some of {', '.join(DETECTORS)}; all, for those that share one pass; or "
            "package.module:name for your own.",
            default=",".join(DEFAULT_DETECTORS),
        ),
    ] = None
    trials: Annotated[
        int | None, _detection("How many detection trials.", default="until the ranking is stable")
    ] = None
    forced: Annotated[bool, _detection("Supply the gold answer and apply no gate.", "--forced")] = (
        False
    )
    lens: Annotated[Path | None, _detection("A tuned lens, for locos-lens.")] = None
    lengths: Annotated[str | None, _probes("Prompt lengths in tokens: 256,1024.")] = None
    ablation_lengths: Annotated[
        str | None, _probes("Those of the held-out probes.", default="the same")
    ] = None
    holdout: Annotated[
        float | None, _probes("The share kept for ablation; 0 for none.", default="0.4")
    ] = None
    seed: Annotated[int | None, _probes("Seeds probes, splits and intervals.", default="0")] = None
    filler: Annotated[Path | None, _probes("Your own filler: a text file or a folder.")] = None
    kinds: Annotated[str | None, _probes("what, who, or what,who.", default="a pilot picks")] = None
    level: Annotated[str | None, _probes("easy or hard.", default="a pilot picks")] = None
    needles: Annotated[
        int | None, _probes("Needles in a built-in context.", default="4; 8 from 500 tokens")
    ] = None
    ablation_needles: Annotated[
        int | None, _probes("Those of the held-out probes.", default="the same")
    ] = None
    depths: Annotated[int | None, _probes("Depths of a nolima or niah grid.", default="10")] = None
    names: Annotated[int | None, _probes("Names for each NoLiMa needle.", default="3")] = None


@dataclass
class AblationOptions:
    heads: Annotated[
        str | None,
        _ablation(
            "Detectors, bottom, random, layer-random, consensus, locos-only, wu-only, or files.",
            default="locos,wu,bottom,random,layer-random",
        ),
    ] = None
    k: Annotated[str | None, _ablation("How many heads: 5,20.")] = None
    tasks: Annotated[
        str | None,
        _ablation(
            "probes, probes:literal, text, cities, popqa, arithmetic, musique, babilong, nolima, "
            "niah, files, or package.module:name for your own rows.",
            default="probes",
        ),
    ] = None
    grade: Annotated[str | None, _ablation("package.module:name of your grade(reply, row).")] = None
    keep_overlap: Annotated[
        bool, _ablation("Also test on rows that chose the heads.", "--keep-overlap")
    ] = False
    mode: Mode = None
    scope: Annotated[
        str | None, _ablation("all (prefill and decode), or decode.", default="all")
    ] = None
    draws: Annotated[int | None, _ablation("Draws of each random control.")] = None
    raw_query: RawQuery = False
    temperature: Annotated[
        float | None, _ablation("Sample on musique, babilong and files.", default="greedy")
    ] = None
    top_p: Annotated[float | None, _ablation("The nucleus to sample from.", default="1")] = None
    top_k: Annotated[int | None, _ablation("Sample from this many tokens.", default="all")] = None
    seeds: Annotated[int | None, _ablation("How many sampled runs.", default="3")] = None

    def options(self, trials: int | None) -> dict[str, Any]:
        found = typed(self) | ({} if trials is None else {"trials": trials})
        return found | {"isolate": False} if found.pop("raw_query", False) else found


@dataclass
class CompressionOptions:
    heads: Annotated[
        str | None,
        _compression(
            "fisher, random, the run's detectors, or head files.", default="all but files"
        ),
    ] = None
    prompts: Annotated[
        Path | None,
        _compression("Your own prompts to calibrate on; no answers.", default="probes and prose"),
    ] = None
    calibration_trials: Annotated[
        int | None, _compression("The most prompts to calibrate on.", default="64")
    ] = None
    tasks: Annotated[
        str | None, _compression("Further tasks whose accuracy must hold, as for ablate.")
    ] = None
    budgets: Annotated[
        str | None,
        _compression("Shares of KV heads with a full cache.", default="0.25,0.5,0.75,0.9"),
    ] = None
    sink: Annotated[
        int | None, _compression("First tokens that the others keep.", default="128")
    ] = None
    recent: Annotated[
        int | None, _compression("Last tokens that the others keep.", default="256")
    ] = None
    length: Annotated[int | None, _compression("Tokens in a built-in prompt.", default="2048")] = (
        None
    )
    trials: Annotated[int | None, _compression("Held-out trials a task.", default="160")] = None
    hold: Annotated[
        float | None, _compression("The share of the accuracy to hold.", default="0.95")
    ] = None
    long_reply: Annotated[int | None, _compression("Tokens in a long reply.", default="256")] = None
    project_length: Annotated[
        int | None, _compression("Give the cache's size at this many tokens.", default="32768")
    ] = None
    project_batch: Annotated[
        int | None, _compression("And for this many texts at once.", default="1")
    ] = None
    max_new_tokens: MaxNewTokens = None


def typed(*groups: Any) -> dict[str, Any]:
    """The options that the user gave. A flag that is off leaves a preset's choice alone."""
    options = {name: value for group in groups for name, value in vars(group).items()}
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a group of options as one argument. typer sees them one by one."""
    parameters = inspect.signature(command).parameters
    groups: Any = {
        name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def call(**options: Any) -> None:
        built = {n: groups[n](**{m: options.pop(m) for m in own}) for n, own in members.items()}
        command(**options, **built)

    flat = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in members.get(name, {name: parameter}).values()
    ]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {member.name: member.annotation for member in flat}
    return call
