"""However a command is stopped, the same command carries on to the unbroken run's files."""

import random
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import faults
from support.commands import (
    ablation,
    computed,
    detection,
    manifest,
    on_rows,
    refused,
    results,
    succeeds,
    write_lines,
)
from support.tiny_trials import rows

KILLS = 10
STAGES = ("Detecting", "Ablating")
SETTINGS = "--holdout", 0.4, "--max-new-tokens", 2, "--device", "cpu"


@dataclass
class Stage:
    name: str
    model: Path
    probes: Path
    # The run that the stage starts from, if any.
    start: Path | None = None

    def prepare(self, run):
        if self.start is None:
            return on_rows(self.model, run, self.probes, *SETTINGS)
        shutil.copytree(self.start, run)
        return ablation(run, "--mode", "query-mean", "--k", "1,3")

    def measure(self, folder):
        self.total = computed(succeeds(*self.prepare(folder / "unbroken")), self.name)
        self.files = results(folder / "unbroken")
        self.moments = faults.moments(self.prepare(folder / "counted"), folder / "counted")
        return self

    def of_kind(self, kind):
        return [moment for moment, found in enumerate(self.moments) if found == kind]

    def is_finished(self, run):
        if not (run / "run.json").exists():
            return False
        return len(manifest(run)["commands"]) == (1 if self.start is None else 2)

    def resume(self, args, run):
        """Carry on to the unbroken run's files, and say how many trials that took."""
        resumed = succeeds(*args)
        assert results(run) == self.files
        assert not list(run.rglob("*.partial"))
        return computed(resumed, self.name)


@pytest.fixture(scope="module", params=STAGES)
def stage(request, tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    # Detection saves its work by the batch, and it takes long prompts to fill several.
    row = rows(filler=90 if request.param == "Detecting" else 1)[0]
    distinct = [row | {"context": f"Day {day}. {row['context']}"} for day in range(10)]
    stage = Stage("Detecting", tiny_folder, write_lines(folder / "probes.jsonl", distinct))
    if request.param == "Ablating":
        succeeds(*stage.prepare(folder / "start"))
        stage = Stage("Ablating", tiny_folder, stage.probes, folder / "start")
    return stage.measure(folder)


def test_ten_kills_at_random_moments(stage, tmp_path):
    rng, half = random.Random(stage.name), KILLS // 2
    # One from each fifth of the moments, so that early and late ones are both certain.
    chosen = [
        rng.choice(found[part * len(found) // half : (part + 1) * len(found) // half])
        for found in map(stage.of_kind, (faults.COMPUTING, faults.WRITING))
        for part in range(half)
    ]
    redone = []
    for moment in chosen:
        run = tmp_path / f"killed-at-{moment}"
        args = stage.prepare(run)
        assert faults.struck(args, run, moment, faults.kill).status == -signal.SIGKILL
        assert run.exists()
        assert not stage.is_finished(run)
        if stage.start is None and (run / "run.json").exists():
            assert "unfinished" in refused("report", run)
        redone.append(stage.resume(args, run))
    # Some kills fell amid the trials, and what was finished by then was kept.
    assert sum(0 < count < stage.total for count in redone) >= 2, redone


def test_ctrl_c(stage, tmp_path):
    run, computing = tmp_path / "run", stage.of_kind(faults.COMPUTING)
    args = stage.prepare(run)
    stopped = faults.struck(args, run, computing[-1], faults.press_ctrl_c)
    assert (stopped.status, stopped.stdout) == (1, "")
    assert "Interrupted. Finished work is kept" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert stage.resume(args, run) < stage.total


@pytest.mark.parametrize("how", ["the last write fails", "a write is cut short"])
def test_a_full_disk(stage, how, tmp_path):
    run, writing = tmp_path / "run", stage.of_kind(faults.WRITING)
    args = stage.prepare(run)
    if how == "the last write fails":
        stopped = faults.struck(args, run, writing[-2], faults.fill_the_disk)
    else:
        stopped = faults.struck(args, run, 0, faults.limit_files_to(3000))
    assert (stopped.status, stopped.stdout) == (1, "")
    assert "The disk is full" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert not list(run.rglob("*.partial"))
    stage.resume(args, run)


def test_a_second_process_is_told_so_and_harms_nothing(stage, tmp_path):
    run = tmp_path / "run"
    args = stage.prepare(run)
    # Between a file's writing and its renaming, where a tidy second process would remove it.
    with faults.paused(args, run, stage.of_kind(faults.WRITING)[-1]):
        assert "Another locos process is working on" in refused(*args)
    assert results(run) == stage.files


@pytest.mark.parametrize("damage", ["a torn last record", "a damaged record", "torn arrays"])
def test_damaged_work_is_dropped_and_redone(damage, tiny_folder, tmp_path):
    # Enough trials for several batches.
    run, trials = tmp_path / "run", 72
    args = detection(tiny_folder, run, "--trials", trials)
    succeeds(*args)
    before = results(run)
    (journal,) = (run / "work").glob("*.jsonl")
    arrays = min((run / "work").glob("*.safetensors"))
    if damage == "a torn last record":
        journal.write_bytes(journal.read_bytes()[:-20])
    elif damage == "a damaged record":
        journal.write_bytes(bytes(20) + journal.read_bytes()[20:])
    else:
        arrays.write_bytes(arrays.read_bytes()[:-20])
    assert 0 < computed(succeeds(*args), "Detecting") < trials
    assert results(run) == before
    assert computed(succeeds(*args), "Detecting") == 0


def test_a_killed_study_gives_the_same_report(tiny_folder, tmp_path):
    def study(run):
        sweep = "--ablation-trials", 4, "--k", 2, "--heads", "locos", "--mode", "output-zero"
        return "study", *detection(tiny_folder, run, "--trials", 4, *sweep)[1:]

    unbroken, run = tmp_path / "unbroken" / "run", tmp_path / "broken" / "run"
    moments = faults.moments(study(unbroken), unbroken)
    last_trial = max(at for at, kind in enumerate(moments) if kind == faults.COMPUTING)
    assert faults.struck(study(run), run, last_trial, faults.kill).status == -signal.SIGKILL
    assert manifest(run)["detection"]
    assert not (run / "ablation.csv").exists()
    assert computed(succeeds(*study(run)), "Detecting") == 0
    assert "report.html" in results(run)
    assert results(run) == results(unbroken)
