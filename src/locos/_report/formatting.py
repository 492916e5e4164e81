"""How numbers, names and tables are written, the same in the terminal, pages and figures."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from locos._names import (
    CIRCUIT,
    INTACT,
    KEEP_ONLY,
    LITERAL,
    NO_NEEDLE,
    PROBES,
    UNANSWERABLE,
    parse_mode,
    parse_ranking,
    parse_task,
)
from locos._run.records import CUT, AblationRow, Detection, Estimate
from locos._stats import Difference

_METRICS = {
    "accuracy": "accuracy",
    "rouge_l": "ROUGE-L",
    "gold_logprob": "gold log-probability",
    "top_heads_score": "top heads' score",
    "loss": "loss (nats per token)",
    "kl": "KL (nats per token)",
    "contribution": "mean |dla| of the ablated heads",
    "dissociation": "dissociation score (ROUGE-L)",
    "dissociation_accuracy": "dissociation score (accuracy)",
}
NO_INTERVAL = "[no interval]"
WHY_NO_INTERVAL = "There is no interval where all the trials come from one fact or group."
WHY_NONE_LEARNED = "A learned mask has no intervals, and no scores by trial."
_TASKS = {
    PROBES: "the evaluation probes",
    NO_NEEDLE: "the probes without their needle",
    UNANSWERABLE: "questions that the needle does not answer",
    LITERAL: "the literal probes",
    "niah": "the literal needles (NIAH)",
    "parametric": "the parametric tasks",
    "text": "ordinary text",
}
# Detectors, controls and data sets, as a figure names them.
_PLAIN = {
    INTACT: "intact",
    "locos": "LOCOS",
    "locos-joint": "LOCOS, chosen jointly",
    CIRCUIT: "learned circuit",
    "attention": "attention only",
    "dla": "direct logit attribution",
    "wu": "Wu et al.",
    "bottom": "bottom heads",
    "random": "random heads",
    "layer-random": "layer-matched random",
    "builtin": "built-in probes",
    "nolima": "NoLiMa",
    "niah": "NIAH",
    "popqa": "PopQA",
    "hotpotqa": "HotpotQA",
    "musique": "MuSiQue",
    "babilong": "BABILong",
    "steps": "step by step",
}
# Control characters, line separators, text direction overrides and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The numbers behind a table or figure, for JSON and CSV: one dict for each row.
Data = list[dict[str, Any]]
_WHY_CUT = (
    "cut: the replies that a limit on tokens ended, which may be wrong for that reason alone. "
    "Allow more new tokens to let them finish."
)


@dataclass
class Table:
    """A table of text cells for the terminal and the pages. Empty columns are not shown."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    # How many columns, from the left, hold names and not numbers.
    names: int = 1
    # Tables of statistics also go to --json and to <key>.csv, as ``data``.
    key: str = ""
    data: Data = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def columns(self) -> list[tuple[str, ...]]:
        return [column for column in zip(self.header, *self.rows, strict=True) if any(column[1:])]

    @property
    def letters(self) -> int:
        """About how wide it is if cells wrap at spaces and hyphens, but not in an interval."""
        unbroken = (re.findall(r"\[.*?\]|\S[^\s-]*", "\n".join(column)) for column in self.columns)
        return sum(max(map(len, pieces), default=0) + 2 for pieces in unbroken)

    @property
    def notes(self) -> list[str]:
        notes = [self.note] if self.note else []
        if any(name == CUT and set(cells) - {"", "0"} for name, *cells in self.columns):
            notes.append(_WHY_CUT)
        if any(NO_INTERVAL in cell for row in self.rows for cell in row):
            notes.append(WHY_NO_INTERVAL)
        return notes


def printable(text: str) -> str:
    """Escape the characters that could control a terminal or break the line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, limit: int) -> str:
    """Shorten text by dropping its middle, since the end of a reply is what is graded."""
    return text if len(text) <= limit else f"{text[: limit // 3]} … {text[3 - 2 * limit // 3 :]}"


def number(value: float, metric: str = "accuracy") -> str:
    if metric == "accuracy":
        return f"{value:.0%}"
    if metric == "effect":  # Most are next to 0, where significant digits would show only noise.
        return f"{value:z.3f}"
    return f"{value:#.3g}" if metric in ("contribution", "score") else f"{value:z.2f}"


def interval(low: float, high: float, metric: str = "accuracy") -> str:
    ends = (number(end, metric).removesuffix("%") for end in (low, high))
    return NO_INTERVAL if math.isnan(low) else f"[{', '.join(ends)}]"


def estimate(row: AblationRow | Estimate | Difference | None, metric: str = "accuracy") -> str:
    if row is None:
        return ""
    return f"{number(row.value, metric)} {interval(row.ci_low, row.ci_high, metric)}"


def signed(found: Difference | None, metric: str = "accuracy", tests: int = 1) -> str:
    """A difference, starred if it is significant. Accuracy is in percentage points."""
    if found is None:
        return ""
    return difference(found, metric).replace(" ", "* " if found.is_clear(tests) else " ", 1)


def difference(found: Sequence[float], metric: str, limit: float = 0, digits: int = 2) -> str:
    """A value and its interval. Decimals are added where rounding would hide on which side of
    -``limit`` they lie, or that a change in accuracy is below 0."""
    scale, digits = (100, 0) if metric == "accuracy" else (1, digits)

    def sides(x: float) -> tuple[bool, bool]:
        return x > round(-limit * scale, 9), x < 0 and metric == "accuracy"

    exact = [round(scale * x, 9) for x in found[:3]]
    while limit and any(sides(round(x, digits)) != sides(x) for x in exact):
        digits += 1
    value, low, high = (f"{scale * x:+z.{digits}f}" for x in found[:3])
    return f"{value} {NO_INTERVAL}" if math.isnan(found[1]) else f"{value} [{low}, {high}]"


def points(amount: str) -> str:
    return f"{amount} point" if amount.lstrip("+-") == "1" else f"{amount} points"


def cut_count(cut: float | None) -> str:
    """A count of truncated replies, which may be a mean over draws or not recorded."""
    return "" if cut is None else f"{cut:.1f}".removesuffix(".0")


def control_cut_clause(detection: Detection) -> str:
    """A clause that says how many replies were truncated in the control without the needle."""
    control, cut = detection.no_needle, detection.no_needle_cut
    return f", with {cut} of {control.n} replies cut" if control and cut else ""


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def size(n_bytes: float) -> str:
    power = min(3, max(0, (int(n_bytes).bit_length() - 1) // 10))
    return f"{n_bytes / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def plain_name(name: str) -> str:
    """As in "Wu et al. on NIAH" for ``wu@niah``, or "BABILong, qa2" for ``babilong:qa2``."""
    method, at, probe_set = name.partition("@")
    if (parts := method.split(":"))[0] in _PLAIN:
        method = ", ".join(_PLAIN.get(part, part) for part in parts)
    return printable(f"{method} on {plain_name(probe_set)}" if at else method)


def selection(heads: str, k: int) -> str:
    """As in "the top 5 locos heads" or "5 random heads"."""
    ranking = parse_ranking(heads)
    if kind := ranking.control:
        name = f"the bottom {count(k, 'head')}" if kind == "bottom" else count(k, f"{kind} head")
        return f"{name} (following {ranking.follows})" if ranking.follows else name
    return f"the top {heads} head" if k == 1 else f"the top {k} {heads} heads"


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric)


def task_name(task: str) -> str:
    parsed = parse_task(task)
    name = _TASKS.get(parsed.base, parsed.probe_kind and f"the '{parsed.probe_kind}' probes")
    return f"{name} ({task})" if name and parsed.options else name or task


def mode_name(label: str) -> str:
    """An ablation mode in words. The scope is always named, even the default one."""
    mode, scope, raw = parse_mode(label)
    words = {
        "all": "prefill and decode",
        "question": "from the question on",
        "decode": "decode only",
    }
    where = words["question" if mode == KEEP_ONLY else scope]
    return f"{mode}, {where}{', raw queries' if raw else ''}"


def mode_contrast(label: str, others: Iterable[str]) -> str:
    """In plain words, what tells a mode from the others. Empty if nothing does."""
    if label == KEEP_ONLY:
        return "only these heads see the evidence"
    mode, scope, raw = own = parse_mode(label)
    site, _, value = mode.partition("-")
    where = {"all": "at every token", "question": "from the question on", "decode": "in the reply"}
    words = f"{site} set to {value}", f"ablated {where[scope]}", "raw queries" * raw
    modes = [parse_mode(other) for other in others if other not in (INTACT, KEEP_ONLY)]
    differing = (words[i] for i in range(3) if any(other[i] != own[i] for other in modes))
    return "" if label == INTACT else ", ".join(filter(None, differing))


def render(template: str, package: str = "locos._report", **values: Any) -> str:
    """Fill a template from the package's assets/. Values are escaped unless they are markup."""
    page = _environment(package).get_template(template).render(**values)
    # Half of a surrogate pair cannot be written as UTF-8.
    return re.sub(r"[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", page)


@cache
def _environment(package: str) -> Environment:
    # Every page extends base.html, which is in this package.
    loader = ChoiceLoader([PackageLoader(name, "assets") for name in (package, "locos._report")])
    environment = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["asset"] = lambda name: Markup(loader.get_source(environment, name)[0])
    environment.policies["json.dumps_kwargs"] = {
        "ensure_ascii": False,
        "allow_nan": False,
        "separators": (",", ":"),
    }
    return environment


def framed(page: str, title: str) -> str:
    """For a notebook. The sandbox keeps the page's script and styles apart from its own."""
    return (
        f'<iframe sandbox="allow-scripts" srcdoc="{escape(page)}" title="{escape(title)}" '
        'style="width:100%;height:760px;border:0"></iframe>'
    )
