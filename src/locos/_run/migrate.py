"""Reading older run formats. Other code gets a current run, plus named rules for what differs.

Migration happens in memory: no file changes until a command adds to the run. Results that an old
run has only in its files are copied into the journal by ``Tables.recover``.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from locos._errors import InputError
from locos._heads import EXACT
from locos._options import CompressSettings
from locos._run.records import ABLATION_FILES, FORMAT_VERSION, TRIALS, Manifest, split_flags
from locos._run.scores import Scores

# The folder under superseded/ for ablation rows whose prompts are now tokenised differently.
OLD_ROWS = "format-1"
OTHER_TOKENS = (
    "This run's scores are from format 1, which tokenised some of its prompts or answers "
    "differently from the tokenizer, or from work that is no longer stored. New results "
    "use the right tokens. Repeat its `locos detect` command to update the scores."
)
OTHER_STOP = (
    "This run was begun in format 1, where a line break ended a reply. It keeps that rule "
    "for your probes; in a new run folder, a reply continues until it gives the answer."
)
OTHER_ROWS = (
    "The run is of format 1, which misread some answers and lists. If your file is unchanged, that "
    "is why its data differs: a finished run can still be reported and ablated, on the rows as "
    "they were. For detection, use a new folder."
)


def current_manifest(stored: dict[str, Any], path: Path) -> Manifest:
    """A run.json of any known format, with what that format did not record filled in."""
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {stored['format_version']}, from a newer locos; "
            f"this one reads up to version {FORMAT_VERSION}. Upgrade locos."
        )
    manifest = Manifest.model_validate(stored)
    if manifest.format_version == 1:
        manifest.began_as, manifest.format_1_tasks = 1, list(manifest.ablation_files)
        if manifest.detection is not None:
            manifest.lines[TRIALS] = manifest.detection.trials
        if any((path / name).exists() for name in ABLATION_FILES):
            manifest.lines |= dict.fromkeys(ABLATION_FILES, 1)
        if manifest.compression is not None:
            manifest.lines["compression.csv"] = 1
    return manifest


def is_old(manifest: Manifest) -> bool:
    """An old run hashed only part of its model's config, and tokenised some text differently."""
    return manifest.began_as == 1


def probe_rules(manifest: Manifest) -> dict[str, bool]:
    """The fields of ``DetectSettings`` that keep new rows comparable with the stored ones."""
    return dict.fromkeys(("first_rows", "stop_at_line_break"), is_old(manifest))


def task_rules(manifest: Manifest) -> dict[str, Collection[str]]:
    """The same for the fields of ``History``. Each lists the tasks that keep the old rule."""
    return dict.fromkeys(("first_rows", "stop_at_line_break", "run_means"), manifest.format_1_tasks)


def why_changed(manifest: Manifest, task: str) -> str:
    """An extra reason, if there is one, why a task's hash may differ from the stored one."""
    reason = " Format 1 also read some files differently, and fixed --max-new-tokens."
    return reason if task in manifest.format_1_tasks else ""


def graders(manifest: Manifest) -> dict[str, str]:
    """The user's graders. Older runs name them only in their commands, where the last one wins."""
    words = " ".join(word for command in manifest.commands for word in command)
    named = {f"+{name}": each for each, name in re.findall(r"--grade[ =](\S+:(\S+))", words)}
    return named | manifest.graders


def compress_options(manifest: Manifest) -> dict[str, Any]:
    """The options of the run's compression. An older run has them only in its last command."""
    if (study := manifest.compression) is None or study.settings is not None:
        return dict(study.settings or {}) if study else {}
    compressions = (each for each in manifest.commands[::-1] if each[1:2] == ["compress"])
    words = split_flags(next(compressions, []))
    pairs = [(flag[2:].replace("-", "_"), v) for flag, v in pairwise(words) if flag[:2] == "--"]
    options: dict[str, Any] = {k: v for k, v in pairs if k in CompressSettings.model_fields}
    options["field"] = [value for name, value in pairs if name == "field"]
    return options | {"skip_bad_rows": "--skip-bad-rows" in words, "bits": EXACT}


def kind_files(manifest: Manifest, files: dict[str, Path], whole: Path) -> dict[str, Path]:
    """The scores file of each kind of probe. Format 1 did not escape the folder names."""
    if not is_old(manifest):
        return files
    found = {unquote(file.parent.name): file for file in whole.parent.glob(f"*/{whole.name}")}
    return {kind: file for kind, file in found.items() if kind in files}


def current_scores(manifest: Manifest, scores: Scores) -> Scores:
    """For trials in a single group, format 1 stored a zero-width interval. It is now NaN."""
    has_no_width = scores.values.any() and np.allclose(scores.ci_low, scores.ci_high, 1e-12, 0)
    if not (is_old(manifest) and has_no_width):
        return scores
    unknown = np.full(len(scores.values), np.nan)
    return replace(scores, ci_low=unknown, ci_high=unknown)
