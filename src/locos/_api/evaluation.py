"""Ablation curves from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from locos._ablation import Mode, Scope
from locos._api.editing import HeadLike, query_heads
from locos._detectors import is_joint
from locos._errors import InputError, python_call, warn
from locos._experiments.ablate import calibration_for, conditions_of, measure
from locos._experiments.caveats import head_warnings, overlap_warnings, reply_warnings
from locos._experiments.head_sets import RESERVED, HeadPlan
from locos._experiments.pilot import run_pilot
from locos._experiments.runner import Runner
from locos._experiments.sources import read_source
from locos._experiments.workloads import Grader, Seen, Sweep
from locos._heads import Head, Shape
from locos._model.checks import verified
from locos._presets import preset_named
from locos._probes.files import Rows
from locos._progress import silent, visible
from locos._run.records import CONTROLS, INTACT, LITERAL, PROBES, AblationOutput, AblationRow
from locos._scores import Scores
from locos._settings import BUILTIN, AblateSettings, as_list

Ranking = Scores | Iterable[HeadLike]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How a task fares with each ranking's top k heads ablated, and with the controls'.

    ``overlap`` is how many of its trials chose the heads; None unless a ranking has its trials.
    """

    _rows: Sequence[AblationRow]
    _outputs: Sequence[AblationOutput]
    _seed: int
    overlap: int | None = None
    _notes: Sequence[str] = ()

    def to_table(self) -> list[dict[str, Any]]:
        """The rows of ablation.csv; ``pandas.DataFrame`` takes them as they are."""
        return [row.model_dump() for row in self._rows]

    @property
    def replies(self) -> list[dict[str, Any]]:
        """Every reply with its marks, as in ablation_outputs.jsonl."""
        return [output.model_dump() for output in self._outputs]

    def difference(self, a: str, b: str, k: int, metric: str | None = None) -> dict[str, float]:
        """``a`` minus ``b`` at ``k``, trial by trial. The intact model is called "none".

        The metric is by default accuracy, or the loss on a text.
        It has ``value``, ``ci_low``, ``ci_high``, ``p`` and ``n``.
        """
        from locos._report.results import paired_difference

        first, second = ((name, 0 if name == INTACT else k) for name in (a, b))
        found = paired_difference(self._rows, self._outputs, first, second, metric, self._seed)
        return found._asdict()

    def plot(self, metric: str | None = None) -> Any:
        """The curves, as a matplotlib figure."""
        from locos._report.figures import curves_figure

        return curves_figure(self._rows, metric)

    def __repr__(self) -> str:
        first = self._rows[0]
        own = (row for row in self._rows if (row.task, row.metric) == (first.task, first.metric))
        lines = (
            f"  {row.heads:<16} k={row.k:<4} {row.value:.3f} [{row.ci_low:.3f}, {row.ci_high:.3f}]"
            for row in own
        )
        return "\n".join(
            [f"{first.metric} on {first.task}, {first.n} trials", *lines, *self._notes]
        )

    def _repr_html_(self) -> str:
        from locos._report.page import curves_html

        notes = "".join(f"<p>{escape(note)}</p>" for note in self._notes)
        return curves_html(self._rows, self._outputs, self._seed) + notes


@python_call()
def evaluate(
    model: Any,
    tokenizer: Any,
    heads: Mapping[str, Ranking] | Ranking,
    task: str | os.PathLike[str] | Rows | None = None,
    k: int | Sequence[int] | None = None,
    mode: Mode = "query-mean",
    grade: Callable[[str, Mapping[str, Any]], object] | None = None,
    *,
    controls: str | Sequence[str] | None = None,
    trials: int | None = None,
    lengths: int | Sequence[int] | None = None,
    draws: int | None = None,
    scope: Scope = "all",
    isolate: bool = True,
    thinking: bool = False,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    fields: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Ablate the top ``k`` heads of each ranking, beside controls, and answer a task.

    A ranking is a ``Scores`` or a list of heads, best first. ``task`` is what ``--tasks`` takes,
    or rows; by default the held-out built-in probes, made as for the first ``Scores`` that was
    found on them. ``grade(reply, row)`` says whether a reply is right. The controls follow the
    first ranking.
    """
    named = heads if isinstance(heads, Mapping) else {getattr(heads, "detector", "heads"): heads}
    scores = {name: each for name, each in named.items() if isinstance(each, Scores)}
    lists = {
        name: query_heads(each) for name, each in named.items() if not isinstance(each, Scores)
    }
    spec = (
        os.fspath(task) if isinstance(task, str | os.PathLike) else PROBES if task is None else None
    )
    settings = AblateSettings.of(
        heads=(*named, *_controls(named, controls)),
        tasks=(spec or "rows",),
        k=None
        if k is None
        else as_list([*k] if isinstance(k, Iterable) and not isinstance(k, str) else k),
        mode=mode,
        scope=scope,
        isolate=isolate,
        trials=trials,
        draws=draws,
        thinking=thinking,
        max_new_tokens=max_new_tokens,
        field=[f"{ours}={theirs}" for ours, theirs in (fields or {}).items()],
        encoding=encoding,
        skip_bad_rows=skip_bad_rows,
    )
    origins = (each._origin for each in scores.values() if each._origin)
    origin = next((each for each in origins if each.settings.probes == BUILTIN), None)
    typed = preset_named(None).detection(
        {"lengths": lengths, "seed": seed, "thinking": thinking or None}
    )
    changes = {name: getattr(typed, name) for name in typed.model_fields_set}
    source = read_source(origin.settings.model_copy(update=changes) if origin else typed)
    source = source.changed(ablation_lengths=(), ablation_needles=None) if lengths else source
    given: Any = {} if spec else {"rows": task}
    sweep = Sweep(settings, source.settings, grader=grade and Grader(grade), given=given)

    with verified(model) as engine:
        shape = engine.anatomy.shape
        _require_fit(scores, lists, shape)
        sets = HeadPlan.of(settings, shape, [*scores], lists).sets(scores.__getitem__)
        conditions = conditions_of(sets, settings.template)
        runner = Runner.of(engine, tokenizer, visible if progress else silent)
        encoder = runner.encoder(thinks=source.settings.thinking)
        if spec in (PROBES, LITERAL) or settings.template.needs_means:
            source = source.fitted(encoder)
        if origin or spec in (PROBES, LITERAL):
            source = source.after(origin.pilot if origin else run_pilot(runner, source, encoder))
        seen = Seen([trial for each in scores.values() for trial in each._trials()])
        workload = sweep.workloads(source, encoder, lambda _: seen)[0]
        encoded = workload.rules.encoder.encode_all(workload.probes)
        calibration = calibration_for(workload, conditions, source, encoder)
        points = measure(runner, workload, encoded, conditions, calibration, source.settings.seed)

    rows = [row for point in points.values() for row in point.rows]
    outputs = [output for point in points.values() for output in point.outputs]
    shown = [*overlap_warnings({workload.name: workload.overlap})]
    shown += head_warnings(sets, next(iter(named)))
    notes = [*reply_warnings(rows, outputs), *shown]
    if spec in (PROBES, LITERAL) and any(is_joint(each.detector) for each in scores.values()):
        notes.append(
            "Joint heads are fitted to the ablation. To see that they leave the rest of the model "
            'whole, also evaluate them with task="cities" or task="arithmetic".'
        )
    for note in notes:
        warn(note)
    overlap = workload.overlap.tested if seen.trials else None
    return Evaluation(rows, outputs, source.settings.seed, overlap, shown)


def _controls(named: Mapping[str, Ranking], asked: str | Sequence[str] | None) -> Sequence[str]:
    if not named or (set(named) & set(RESERVED)):
        raise InputError(f"Give at least one ranking, and call none of them {', '.join(RESERVED)}.")
    # A list of heads need not reach down to the worst.
    has_bottom = isinstance(next(iter(named.values())), Scores)
    usable = [name for name in CONTROLS if has_bottom or name != "bottom"]
    if unknown := set(as_list(asked) or ()) - set(usable):
        raise InputError(f"No control {min(unknown)!r} here; choose among {', '.join(usable)}.")
    return usable if asked is None else as_list(asked)


def _require_fit(
    scores: Mapping[str, Scores], lists: Mapping[str, list[Head]], shape: Shape
) -> None:
    for name, each in scores.items():
        if each._shape != shape:
            raise InputError(f"{name} is for a model of {each._shape}, but this one has {shape}.")
    for name, heads in lists.items():
        if not heads or len(set(heads)) < len(heads):
            raise InputError(f"The ranking {name} is empty, or names a head twice.")
        for head in heads:
            shape.require(head)
