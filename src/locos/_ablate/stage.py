"""Ablation as a stage of a run: what it adds to the tables, and what it measures again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple

import numpy as np

from locos._ablate.head_sets import FOLLOWING, HeadPlan
from locos._ablate.measure import (
    Conditions,
    calibration_for,
    conditions_of,
    keep_finished_replies,
    measure,
)
from locos._ablate.mediation import measure_mediation, mediation_plan
from locos._ablate.workloads import History, Seen, Sweep, Workload
from locos._errors import InputError, warn
from locos._heads import as_head
from locos._names import PROBES, Ablation, parse_task
from locos._run import migrate
from locos._run.folder import Run
from locos._run.journal import Point, content_key
from locos._run.records import NOTHING_ABLATED, AblationRow, Condition
from locos._run.runner import reply_key
from locos._run.workspace import Workspace
from locos._stats import mean_interval
from locos._text.encoding import Trial

# The detector whose scores say how much a head writes towards or against the answer.
_WRITTEN = "dla"


def history(space: Workspace) -> History:
    if space.found is None:
        return History()
    measured, manifest = space.tables.conditions(), space.run.manifest
    return History(
        {task: own[NOTHING_ABLATED] for task, own in measured.items() if NOTHING_ABLATED in own},
        manifest.reply_limits,
        [task for task, own in measured.items() if len(own) > 1],
        seeds={task: own.get(NOTHING_ABLATED, 1) for task, own in space.tables.draws().items()},
        **migrate.task_rules(manifest),
    )


class AblationStage:
    """Adds to a run's ablation results. All rows of one task rest on the same trials."""

    def __init__(self, space: Workspace, sweep: Sweep, plan: HeadPlan) -> None:
        self._space, self._sweep, run = space, sweep, space.run
        follow, stored = run.manifest.controls_follow, space.tables.head_sets()
        self._plan = plan.in_run(follow, stored) if plan.detectors else plan
        if {*plan.names} & {*FOLLOWING}:
            run.manifest.controls_follow = self._plan.reference
        self._encoder = space.encoder(thinks=run.settings.thinking)
        self.workloads = sweep.workloads(space.source, self._encoder, self._seen)
        if not sweep.settings.side_checks:
            self.workloads = [each for each in self.workloads if not each.is_control]
        self.trials = {w.name: w.rules.encoder.encode_all(w.probes) for w in self.workloads}
        self._hashes = {workload.name: self._hash(workload) for workload in self.workloads}
        contents = {name: [content_key(heads)] for name, heads in plan.files.items()}
        _bind_names(run, contents | {w.name: w.contents for w in self.workloads if w.contents})
        if sweep.grader:
            run.manifest.graders[sweep.grader.suffix] = sweep.grader.reference
        self._sets = self._plan.sets(run.scores)
        self._asked = conditions_of(self._sets, sweep.settings.template)
        # A forced answer cannot follow thinking.
        relay = mediation_plan(plan, sweep.settings.template, run.manifest.relay)
        self.relay = relay if sweep.settings.side_checks and not run.settings.thinking else None

    def asked(self, workload: Workload) -> Conditions:
        return (
            {NOTHING_ABLATED: self._asked[NOTHING_ABLATED]} if workload.is_control else self._asked
        )

    def conditions(self, workload: Workload) -> Conditions:
        """Those asked for, with any further draws that the run has of them.

        The run's others join them, if those rest on other trials or replies.
        """
        space, asked = self._space, self.asked(workload)
        stands = space.run.manifest.task_hashes.get(workload.name) == self._hashes[workload.name]
        earlier, sets = space.tables.draws()[workload.name], space.tables.head_sets()
        # The intact model answers once for each seed.
        draws = {c: n // earlier.get(NOTHING_ABLATED, 1) or 1 for c, n in earlier.items()}
        return dict(asked) | {
            condition: [
                Ablation.of_label(map(as_head, each.ablated), condition.mode)
                for each in sets
                if (each.heads, each.k) == condition[:2] and each.draw < count
            ]
            for condition, count in draws.items()
            if (count > len(asked[condition]) if condition in asked else not stands)
        }

    def calibration(self, workload: Workload, conditions: Conditions) -> list[Trial]:
        return calibration_for(workload, conditions, self._space.source, self._encoder)

    def reuse_replies(self) -> None:
        for workload in self.workloads:
            trials, conditions = self.trials[workload.name], self.conditions(workload)
            calibration = self.calibration(workload, conditions)
            keep_finished_replies(self._space.journal, workload, trials, conditions, calibration)

    def run(
        self, serve: Callable[["AblationStage"], None] | None = None
    ) -> list[tuple[str, str, int, str]]:
        """Gives the task, heads, k and mode of each point that was asked for.

        ``serve`` may put replies in the journal first. The rest are computed here.
        """
        space, points = self._space, list[Point]()
        manifest = space.run.manifest
        for workload in self.workloads:
            self._say_what_changes(workload, self.conditions(workload))
        self.reuse_replies()
        if serve:
            serve(self)
        for workload in self.workloads:
            trials, conditions = self.trials[workload.name], self.conditions(workload)
            calibration = self.calibration(workload, conditions)
            found = measure(
                space.load_runner(), workload, trials, conditions, calibration, manifest.seed
            )
            if parse_task(workload.name).base == PROBES:
                for condition, row in _contributions(space.run, workload.name, conditions):
                    found[condition].rows.append(row)
                if self.relay:
                    asked = trials, workload.rules, self._sweep.settings.template, calibration
                    manifest.relay = measure_mediation(
                        space.load_runner(), self.relay, space.run.scores, *asked, manifest.seed
                    )
            points += found.values()

        # What the names stand for is stored before any row that uses them.
        hashes = self._hashes
        manifest.task_hashes = {
            k: v for k, v in manifest.task_hashes.items() if hashes.get(k, v) == v
        }
        if limit := self._sweep.settings.max_new_tokens:
            manifest.reply_limits |= dict.fromkeys(hashes, limit)
        space.save_manifest()
        space.tables.add(points, self._sets)
        space.run.manifest.task_hashes |= hashes
        space.run.manifest.overlap |= {w.name: w.overlap for w in self.workloads}
        return [(w.name, *condition) for w in self.workloads for condition in self.asked(w)]

    def _seen(self, task: str) -> Seen:
        """A further probe set counts once a ranking that it chose is tested on the task."""
        run, earlier = self._space.run, self._space.tables.conditions().get(task, {})
        sets = self._plan.probe_sets(condition.heads for condition in earlier)
        further = [t for name in sets for t in run.other_records.get(name, ())]
        leave_out = self._sweep.settings.drop_overlap and not self._sweep.keep_overlap
        return Seen(run.trials() + further, leave_out)

    def _hash(self, workload: Workload) -> str:
        keys = [reply_key(trial, workload.rules) for trial in self.trials[workload.name]]
        samplings = [each and astuple(each) for each in workload.samplings]
        grader = self._sweep.grader and (self._sweep.grader.code_hash, workload.graded_on)
        # Rows that an earlier rule graded lack this ending, and so are graded again.
        return content_key(keys, samplings, grader) + "+2" * (not grader)

    def _say_what_changes(self, workload: Workload, conditions: Conditions) -> None:
        space, task, trials = self._space, workload.name, self.trials[workload.name]
        earlier = space.tables.conditions().get(task, {})
        stored = space.run.manifest.task_hashes.get(task)
        if not earlier or (stored and self._hashes[task].startswith(stored)):
            return
        sizes, keys = (
            {*earlier.values()},
            (reply_key(t, workload.rules, workload.samplings[0]) for t in trials),
        )
        if task not in space.run.manifest.task_hashes:
            if sizes == {len(trials)} and all(map(space.journal.get, keys)):
                return
            # An older run's rows may rest on tokens that nothing makes any more.
            if space.writes:
                space.run.keep_copy(migrate.OLD_ROWS)
        elif len(trials) < max(sizes) and space.writes and not workload.is_control:
            space.run.keep_copy(f"{max(sizes)}-held-out-trials")
        if len(conditions) > len(self.asked(workload)):
            warn(
                f"The run's earlier rows of {task} rest on other trials, tokens or limits "
                f"({max(sizes)} trials; now {len(trials)}). So that none is mixed with the new, "
                "they are all measured again. Stored replies are not computed twice."
            )


def _contributions(
    run: Run, task: str, conditions: Conditions
) -> Iterator[tuple[Condition, AblationRow]]:
    """How much the ablated heads wrote towards or against the answer, on the detection trials."""
    if _WRITTEN not in run.detection.detectors or not run.trial_scores(_WRITTEN).size:
        return
    sizes, heads = np.abs(run.trial_scores(_WRITTEN)), run.manifest.model.shape.heads
    groups = [trial.group for trial in run.trials() if trial.passed]
    for condition, draws in conditions.items():
        if columns := [heads.index(head) for ablation in draws for head in ablation.heads]:
            found = mean_interval(sizes[:, columns].mean(1), groups, run.manifest.seed)
            yield condition, AblationRow.of(task, condition, "contribution", found, len(groups))


def _bind_names(run: Run, contents: Mapping[str, Sequence[str]]) -> None:
    """In one run's results, the name of a file or a task stands for one content."""
    bound = run.manifest.ablation_files
    for name, hashes in contents.items():
        if bound.get(name, hashes[0]) not in hashes:
            raise InputError(
                f"{name} has changed since {run.path} ablated with it, and the results would be "
                f"mixed.{migrate.why_changed(run.manifest, name)} Give a new version of a file "
                "another name."
            )
        bound[name] = hashes[0]
