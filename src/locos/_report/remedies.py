"""The commands that would measure what a run lacks."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from locos._data.published import local_copy
from locos._names import CONTROLS, PROBES, parse_mode, parse_ranking, parse_task
from locos._presets import is_file
from locos._run.folder import Run
from locos._run.records import AblationRow, Manifest, split_flags
from locos._text.probe import Side, split_rows

_SAMPLING = {"T": "--temperature", "p": "--top-p", "k": "--top-k"}


def command(
    run: Run,
    folder: str,
    tasks: Sequence[str],
    heads: Sequence[str],
    ks: str,
    mode: str,
    more: Sequence[str],
    is_anew: bool,
) -> str | None:
    """A shell command that ablates these heads on these tasks. It first scores any that need it.

    None if it would need settings, rows or a grader that only a Python session had.
    """
    manifest, commands = run.manifest, []
    # A control that follows another ranking, such as bottom:wu, is asked for by its plain name.
    names = list(dict.fromkeys(parse_ranking(name).control or name for name in heads))
    missing = [name for name in names if name not in (*CONTROLS, *run.detection.detectors)]
    graders = (flag for task in tasks for flag in _flags(manifest, parse_task(task).options))
    is_own = any(parse_task(task).base == "rows" for task in tasks)
    is_own |= any(flag.startswith("__main__:") for flag in graders)
    if manifest.has_python_calls and (missing or is_anew or is_own):
        return None
    folder += "-more" * is_anew  # A run keeps the rows that it began with.
    if missing or is_anew:
        earlier = [words for words in manifest.commands if words[1:2] in (["detect"], ["study"])]
        detect = earlier[-1] if earlier else ["locos", "detect", manifest.model.name, "-o", "RUN"]
        detectors = ",".join(dict.fromkeys([*run.settings.detectors, *missing]))
        if "--detectors" in detect:
            at = detect.index("--detectors")
            detect = [*detect[:at], *detect[at + 2 :]]
        detect = [*detect, "--detectors", detectors]
        if run.detection.trials and not run.detection.passed:
            # Forced answers need no trial to pass. They are other trials, so another run.
            folder, detect = f"{folder}-forced", [*detect, "--forced"]
        commands.append([folder if word == "RUN" else word for word in detect])

    method, scope, raw = parse_mode(mode)
    how = ["--mode", method] * (method != "query-mean") + ["--scope", scope] * (scope != "all")
    how += ["--raw-query"] * raw
    # Tasks that are read, answered and graded alike share a command.
    specs = defaultdict(list)
    for task in tasks:
        spec, reading = _as_given(manifest, parse_task(task).base)
        specs[*reading, *_flags(manifest, parse_task(task).options)].append(spec)
    for flags, alike in specs.items():
        what = ["--tasks", ",".join(alike), "--heads", ",".join(names), "--k", ks]
        commands.append(["locos", "ablate", folder, *what, *how, *flags, *more])
    return " && ".join(map(shlex.join, commands))


def file_rows(run: Run, side: Side) -> int:
    """How many rows of the user's probes a side has. 0 for generated probes."""
    if not is_file((settings := run.settings).probes):
        return 0
    splits = split_rows(run.probes(), settings.holdout, settings.seed)
    return len(splits[side] or splits["detection"])


def is_used_whole(run: Run, intact: AblationRow) -> bool:
    """Whether a task is a user's file, of which more --trials would find no further row."""
    task, overlap = parse_task(intact.task).base, run.manifest.overlap.get(intact.task)
    if task == PROBES:
        return 0 < file_rows(run, "evaluation") <= intact.n + (overlap.left_out if overlap else 0)
    # A task's size is not stored, but its last limit is among the commands, unless a preset's.
    limits = [
        values.get("--trials") if given[1] == "ablate" else values.get("--ablation-trials", "0")
        for given in run.manifest.commands
        if task in (values := dict(pairwise(split_flags(given)))).get("--tasks", "").split(",")
    ]
    *_, limit = math.inf, *map(int, filter(None, limits))
    return bool(limits and Path(task).suffix) and intact.n < limit


def _as_given(manifest: Manifest, task: str) -> tuple[str, list[str]]:
    """A task as the user last gave it, with its local copy, and the options that read its file."""
    family = task.partition(":")[0]
    for given in reversed(manifest.commands):
        values = dict(pairwise(words := split_flags(given)))
        for spec in values.get("--tasks", "").split(","):
            name, _, path = spec.partition("=")
            if task == spec:
                pairs = (pair for pair in pairwise(words) if pair[0] in ("--field", "--encoding"))
                reading = [word for pair in pairs for word in pair]
                return spec, reading + ["--skip-bad-rows"] * ("--skip-bad-rows" in words)
            if path and name.partition(":")[0] == family:
                return f"{task}={path}", []
        if "--data" in values:
            return local_copy(task, Path(values["--data"])), []
    return task, []


def _flags(manifest: Manifest, options: str) -> Iterator[str]:
    """The flags that give a task's name these options, such as +thinking+T0.6."""
    for option in options.split("+")[1:]:
        if grader := manifest.graders.get(f"+{option}"):
            yield from ("--grade", grader)
        elif option in ("thinking", "overlap"):
            yield "--thinking" if option == "thinking" else "--keep-overlap"
        elif flag := _SAMPLING.get(option[:1]):
            yield from (flag, option[1:])
