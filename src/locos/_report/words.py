"""How numbers and names are written, the same in the terminal, the page and the figures."""

import re

from locos._run.records import CONTROLS, INTACT, LITERAL, NO_NEEDLE, PROBES, AblationRow, Estimate

METRICS = {
    "accuracy": "accuracy",
    "rouge_l": "ROUGE-L",
    "gold_logprob": "gold log-probability",
    "loss": "loss (nats per token)",
    "contribution": "mean |dla| of the ablated heads",
    "dissociation": "dissociation score",
}
_HEADS = {INTACT: "intact", "layer-random": "random, same layers"}
_TASKS = {
    PROBES: "the evaluation probes",
    NO_NEEDLE: "the probes without their needle",
    LITERAL: "the literal probes",
    "niah": "the literal needles (NIAH)",
    "parametric": "the parametric tasks",
    "text": "ordinary text",
}
# Controls, line separators, overrides of the writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line of text that cannot steer a terminal: such characters are written as escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def number(value: float, metric: str = "accuracy") -> str:
    if metric == "accuracy":
        return f"{value:.0%}"
    return f"{value:.3g}" if metric == "contribution" else f"{value:z.2f}"


def points(difference: float, metric: str = "accuracy") -> str:
    """A difference with its sign; in accuracy, as percentage points."""
    return f"{100 * difference:+z.0f}" if metric == "accuracy" else f"{difference:+z.2f}"


def interval(row: AblationRow | Estimate, metric: str = "accuracy") -> str:
    low, high = (number(end, metric).removesuffix("%") for end in (row.ci_low, row.ci_high))
    return f"[{low}, {high}]"


def estimate(row: AblationRow | Estimate | None, metric: str = "accuracy") -> str:
    return "" if row is None else f"{number(row.value, metric)} {interval(row, metric)}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def size(n_bytes: float) -> str:
    power = min(3, max(0, (int(n_bytes).bit_length() - 1) // 10))
    return f"{n_bytes / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def heads_name(heads: str) -> str:
    return _HEADS.get(heads, heads)


def selection(heads: str, k: int) -> str:
    """As in "the top 5 locos heads" or "5 random heads"."""
    if heads == "bottom":
        return f"the bottom {count(k, 'head')}"
    if heads in CONTROLS:
        return count(k, "random head") + ("" if heads == "random" else " from the same layers")
    return f"the top {heads} head" if k == 1 else f"the top {k} {heads} heads"


def task_name(task: str) -> str:
    kind = task.removeprefix(f"{PROBES}:")
    return _TASKS.get(task, task if kind == task else f"the '{kind}' probes")


def mode_name(mode: str) -> str:
    """The mode with its scope, which a result must always name."""
    base, *options = mode.split("+")
    scope = "decode only" if "decode" in options else "prefill and decode"
    site = ", at the un-isolated query site" if "raw" in options else ""
    return f"{base}, {scope}{site}"
