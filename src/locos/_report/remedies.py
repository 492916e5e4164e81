"""The commands that would measure what a run lacks."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from locos._data.published import local_copy
from locos._names import CONTROLS, parse_mode, parse_ranking, parse_task
from locos._run.folder import Run
from locos._run.records import Manifest

_SAMPLING = {"T": "--temperature", "p": "--top-p", "k": "--top-k"}


def command(
    run: Run, folder: str, tasks: Sequence[str], heads: Sequence[str], k: int, mode: str, *more: str
) -> str:
    """A shell command that ablates these heads on these tasks. It first scores any that need it."""
    manifest, commands = run.manifest, []
    # A control that follows another ranking, such as bottom:wu, is asked for by its plain name.
    names = list(dict.fromkeys(parse_ranking(name).control or name for name in heads))
    if missing := [name for name in names if name not in (*CONTROLS, *run.detection.detectors)]:
        earlier = [words for words in manifest.commands if words[1:2] in (["detect"], ["study"])]
        detect = earlier[-1] if earlier else ["locos", "detect", manifest.model.name, "-o", "RUN"]
        detectors = ",".join(dict.fromkeys([*run.settings.detectors, *missing]))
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
        what = ["--tasks", ",".join(alike), "--heads", ",".join(names), "--k", str(k)]
        commands.append(["locos", "ablate", folder, *what, *how, *flags, *more])
    return " && ".join(map(shlex.join, commands))


def _as_given(manifest: Manifest, task: str) -> tuple[str, list[str]]:
    """A task as the user last gave it, with its local copy, and the options that read its file."""
    family = task.partition(":")[0]
    for given in reversed(manifest.commands):
        words = [part for w in given for part in (w.split("=", 1) if w[:2] == "--" else [w])]
        values = dict(pairwise(words))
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
