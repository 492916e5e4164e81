"""What a run folder stores. docs/run-folder.md describes the files for outside readers.

A field with a default may be missing from an older run. Field names are part of the format.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_serializer

from locos._detectors import main_of
from locos._heads import EXACT, Cached, Shape
from locos._names import INTACT, KEEP_ONLY, NO_HEAD

FORMAT_VERSION = 2
TRIALS = "trials.jsonl"
ABLATION_FILES = ("ablation.csv", "ablation_outputs.jsonl", "ablation_heads.jsonl")
COMPRESSION_FILES = ("compression.csv", "divergence.csv")
CIRCUIT_FILES = ("circuit.jsonl", "paths.csv")

# Names in compression results: the Fisher ranking of KV heads, and the two tasks that only measure
# divergence, since they have no gold answer.
FISHER, LONG_REPLIES, OWN_PROMPTS = "fisher", "long replies", "your prompts"
# The metric that counts replies truncated by a token limit.
CUT = "cut"

# One end of a 95% interval. NaN if all trials are in one group: null in JSON, an empty cell in CSV.
Bound = Annotated[float, BeforeValidator(lambda end: math.nan if end in (None, "") else end)]
_Blank = BeforeValidator(lambda cell: None if cell == "" else cell)


def is_cut(ending: str | None) -> bool:
    """Whether a token limit truncated the reply."""
    return ending is not None and ending.endswith("limit")


def without_server(command: Sequence[str]) -> list[str]:
    """A command line with the value of --serve replaced by SERVER, since it may hold a secret."""
    words = ["--serve=SERVER" if word.startswith("--serve=") else word for word in command]
    return ["SERVER" if at and words[at - 1] == "--serve" else w for at, w in enumerate(words)]


def split_flags(command: Sequence[str]) -> list[str]:
    """A command line with each --flag=value as two words."""
    return [part for w in command for part in (w.split("=", 1) if w[:2] == "--" else [w])]


class Record(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class Estimate(Record):
    value: float
    ci_low: Bound
    ci_high: Bound
    n: int

    @classmethod
    def of(cls, interval: Any, n: int) -> Self:
        value, low, high = map(float, interval)
        return cls(value=value, ci_low=low, ci_high=high, n=n)


class ModelInfo(Record):
    name: str
    revision: str | None = None
    architecture: str
    dtype: str
    device: str
    trust_remote_code: bool = False
    weights_hash: str
    config_hash: str = ""
    # The config entries that affect the model's output.
    config: dict[str, Any] = {}
    template_hash: str
    query_heads: tuple[int, ...]
    kv_heads: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return Shape(self.query_heads, self.kv_heads)


class PilotResult(Record):
    kind: str
    level: str
    accuracy: float
    chance: float
    n: int
    chosen: bool


class ProbeSet(Record):
    """An extra probe set. Its scores are named detector@set."""

    data_hash: str
    trials: int
    passed: int


class Detection(Record):
    detectors: list[str]
    trials: int
    passed: int
    forced: bool
    # The number of truncated replies. None if no reply was generated.
    cut: int | None = None
    # Greedy accuracy on the detection trials, and on the same questions without their needle.
    accuracy: Estimate | None = None
    no_needle: Estimate | None = None
    # The number of truncated replies without the needle.
    no_needle_cut: int | None = None
    # How often the needle's answer is also given to a question that the needle does not answer.
    unanswerable: Estimate | None = None
    chance: float | None = None
    # Per detector, the share of its top stability_k heads that two halves of the facts agree on.
    stability: dict[str, float] = {}
    stability_k: int = 0
    # Detection stopped before the trial limit because the ranking was stable.
    stopped_early: bool = False
    other_sets: dict[str, ProbeSet] = {}
    # What each of the user's own detectors measures.
    descriptions: dict[str, str] = {}
    warnings: list[str] = []

    @property
    def main_detector(self) -> str | None:
        return main_of(self.detectors)


class Compression(Record):
    sink: int
    recent: int
    context_tokens: int
    # The share of the full cache's accuracy that the plan had to be shown to keep, if any.
    hold: float | None
    best_heads: str | None
    best_kv_fraction: float | None
    recommendation: str
    best_full_kv_heads: int | None = None
    # The user's file of calibration prompts for the Fisher ranking, if any.
    prompts: str | None = None
    projected_tokens: int | None = None
    projected_batch: int = 1
    # The plan's ranking. In an older run without a plan, the one with the least divergence.
    default_ranking: str | None = None
    # KV heads, best first.
    rankings: dict[str, list[str]] = {}
    fisher: dict[str, float] = {}
    # The plan's bits, and the chunks of the prefill that it was tested with.
    best_bits: int = EXACT
    prefill_chunk: int | None = None
    # --max-kl, for each task that had to meet it.
    kl_limits: dict[str, float] = {}
    # What each layer caches, and a sample of the model's weights.
    layers: dict[int, Cached] = {}
    weights: list[float] = []
    # The options that were given, which a later command keeps. None in an older run.
    settings: dict[str, Any] | None = None


class Mediation(Record):
    """How much the ``watched`` LOCOS heads attend to the needle while writing the gold answer."""

    # The ranking whose top k were ablated.
    heads: str
    k: int
    mode: str
    # The number of random control sets, drawn from the same layers as the ablated heads.
    draws: int
    watched: list[str]
    intact: Estimate
    ablated: Estimate
    matched: Estimate
    # ablated minus matched, trial by trial.
    difference: Estimate


class Overlap(Record):
    """How far a task's data overlaps with the trials that the heads were detected on."""

    # Rows that were dropped for this reason. For a needle set, needles.
    left_out: int = 0
    # Trials that were evaluated despite overlapping.
    tested: int = 0


class Manifest(Record):
    """run.json"""

    format_version: int = FORMAT_VERSION
    # The format that the run was created in. Only migrate.py reads it.
    began_as: int = FORMAT_VERSION
    seed: int
    settings: dict[str, Any]
    model: ModelInfo
    data_hash: str
    lens_hash: str | None = None
    # What `locos compare` added to another run's lengths, to make room for a longer chat template.
    extra_tokens: int = 0
    versions: dict[str, str]
    # The argument lists of the commands that made this run, in order. A call from Python is one
    # word, its function's name.
    commands: list[Annotated[list[str], AfterValidator(without_server)]] = []
    # A hash of the manifest and result tables after the latest command.
    state: str = ""
    pilot: list[PilotResult] = []
    detection: Detection | None = None
    # The ranking that the controls bottom and layer-random derive from, unless they name another.
    controls_follow: str | None = None
    # The user's graders: the suffix in task names (+name) -> module:function.
    graders: dict[str, str] = {}
    overlap: dict[str, Overlap] = {}
    # By name, the hash of each head file and task file that was ablated.
    ablation_files: dict[str, str] = {}
    # Tasks that were ablated before the run was migrated. Only migrate.py reads it.
    format_1_tasks: list[str] = []
    # By task, the requested --max-new-tokens, and a hash of everything its results depend on.
    reply_limits: dict[str, int] = {}
    task_hashes: dict[str, str] = {}
    ablation_warnings: list[str] = []
    relay: Mediation | None = None
    compression: Compression | None = None
    # The run was created by `locos compress`, and has had no detection since.
    only_compress: bool = False
    # The user's detectors: name -> the label of its scores in the journal.
    own_detectors: dict[str, str] = {}
    # Each result file's line count, to notice one that is truncated or missing.
    lines: dict[str, int] = {}

    @property
    def has_python_calls(self) -> bool:
        return any(len(words) == 1 for words in self.commands)


class TrialRecord(Record):
    """A line of trials.jsonl."""

    id: str
    prompt: str
    answer: str
    output: str
    passed: bool
    reason: str | None = None
    correct: bool | None = None
    aliases: list[str] = []
    question: str | None = None
    # Character offsets into prompt.
    evidence: list[tuple[int, int]]
    group: str
    kind: str
    prompt_tokens: int
    # Where the evidence starts in the context, from 0 to 1.
    depth: float
    answer_steps: int = 0
    # All that the model wrote, with any thinking.
    generated_tokens: int | None = None
    # Why the reply ended. None if the gold answer was teacher-forced.
    ending: str | None = None
    # None if the model thinks first, or if the answer merges with the prompt's last token.
    gold_logprob: float | None = None

    @model_serializer(mode="wrap")
    def _as_stored(self, serialise: Any) -> dict[str, Any]:
        """An older run's file stays as it is when the run is resumed."""
        return {k: v for k, v in serialise(self).items() if k != "gold_logprob" or v is not None}

    @property
    def needle(self) -> str:
        return " ".join(self.prompt[start:end] for start, end in self.evidence)

    @property
    def asked(self) -> str:
        """The prompt up to the end of its question, without what a template adds after that."""
        question = (self.question or "").strip()
        return "".join(self.prompt.rpartition(question)[:2]) if question else self.prompt


class Condition(NamedTuple):
    """Which heads are ablated, and how."""

    heads: str
    k: int
    mode: str


NOTHING_ABLATED = Condition(INTACT, 0, INTACT)
# The floor of the test of sufficiency: no head sees the evidence.
FLOOR = Condition(NO_HEAD, 0, KEEP_ONLY)


class AblationRow(Record):
    """A row of ablation.csv."""

    task: str
    heads: str
    k: int
    mode: str
    metric: str
    value: float
    ci_low: Bound
    ci_high: Bound
    n: int

    @classmethod
    def of(cls, task: str, condition: Condition, metric: str, interval: Any, n: int) -> Self:
        return cls(
            task=task, metric=metric, **condition._asdict(), **dict(Estimate.of(interval, n))
        )


class AblationOutput(Record):
    """A line of ablation_outputs.jsonl: one answer under one set of ablated heads."""

    task: str
    id: str
    heads: str
    k: int
    mode: str
    draw: int = 0
    group: str
    kind: str
    question: str | None = None
    evidence: str
    answer: str
    output: str
    correct: bool
    rouge_l: float
    # None in a reply from a server.
    gold_logprob: float | None
    # In nats per token, for the language-modelling task.
    loss: float | None = None
    chance: float | None = None
    # Why the reply ended.
    ending: str | None = None
    # As in TrialRecord. The depth is None where no evidence is marked.
    prompt_tokens: int | None = None
    depth: float | None = None
    # Under keep-only: from the intact model's predictions along its reply, in nats a token.
    kl: float | None = None

    @model_serializer(mode="wrap")
    def _as_stored(self, serialise: Any) -> dict[str, Any]:
        return {k: v for k, v in serialise(self).items() if k != "kl" or v is not None}


class AblatedHeads(Record):
    """A line of ablation_heads.jsonl: one set of ablated heads."""

    heads: str
    k: int
    draw: int
    ablated: list[str]
    # How many were drawn at random to break a tie. None if ties went to the earlier heads.
    tied: int | None = None


class PathRow(Record):
    """A row of paths.csv: what blinding the sender alone does to a head of a later layer."""

    # The ranking whose top heads are the senders.
    heads: str
    sender: str
    receiver: str
    # Blinded minus intact, at the answer's steps: the receiver's attention on the evidence,
    attention_change: float
    attention_ci_low: Bound
    attention_ci_high: Bound
    # and its LOCOS score.
    score_change: float
    score_ci_low: Bound
    score_ci_high: Bound
    n: int


class Example(Record):
    """One head on one trial, in the row from the question on that attends most to the evidence.

    For a writer, it is the row that predicts the answer's first token.
    """

    question: str
    answer: str
    # The row's own token.
    query: str
    # The evidence's tokens, each with the attention that it gets.
    reads: list[tuple[str, float]]
    # The top tokens and logits of what the head writes from the evidence, by the logit lens.
    promotes: list[tuple[str, float]]


class Sender(Record):
    """A line of circuit.jsonl: a head whose paths were measured, in the order of its ranking."""

    heads: str
    head: str
    # A writer adds to the answer's logit itself. A feeder makes later heads do so.
    role: Literal["writer", "feeder", "unclear"]
    # In the intact model, its attention on the evidence at the answer's steps.
    attention: float
    # The LOCOS score that blinding it takes from itself, and from all later heads together.
    direct: Estimate
    indirect: Estimate
    examples: list[Example]


class CompressionRow(Record):
    """A row of compression.csv. The uncompressed cache is heads=none."""

    task: str
    heads: str
    full_kv_heads: int
    kv_bytes: int
    kv_fraction: float
    accuracy: float
    ci_low: Bound
    ci_high: Bound
    n: int
    # How many of the n replies were truncated.
    cut: Annotated[int | None, _Blank] = None
    # The share of the full cache's accuracy that is lost, and its one-sided 95% bound.
    loss: Annotated[float | None, _Blank] = None
    loss_bound: Annotated[float | None, _Blank] = None
    # About how many trials the bound needs to meet ``Compression.hold``. None if it never would.
    trials_needed: Annotated[int | None, _Blank] = None
    projected_bytes: Annotated[int | None, _Blank] = None
    bits: int = EXACT
    # How many times smaller than a full cache in 16 bits it is, at the projected length.
    shrink: Annotated[float | None, _Blank] = None


class DivergenceRow(Record):
    """A row of divergence.csv: how far a budget's predictions are from the full cache's."""

    task: str
    heads: str
    full_kv_heads: int
    # In nats per token, along the full cache's reply.
    kl: float
    ci_low: Bound
    ci_high: Bound
    agreement: float
    # The KL minus that of the study's first ranking at this budget, trial by trial.
    gap: Bound
    gap_low: Bound
    gap_high: Bound
    n: int
    reply_tokens: float
    bits: int = EXACT
