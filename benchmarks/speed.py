"""Times the product beside the plain loop, in turns, and checks that their results are equal.

Run it as `make bench`, or `python benchmarks/speed.py --help`.
"""

import argparse
import platform
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from locos._ablate.job import run_ablation
from locos._ablate.workloads import TaskSet
from locos._detect.detector_list import DetectorList
from locos._detect.job import read_request, run_detection
from locos._detect.scoring import Scorer
from locos._heads import as_head
from locos._model.checks import verified
from locos._model.kernels import wide_products
from locos._model.loading import Source, quieten
from locos._options import AblateSettings
from locos._presets import PRESETS
from locos._report.terminal import update_report
from locos._run.runner import Runner
from locos._run.workspace import workspace
from locos._study import run_study

import baseline
import workloads

ONE_PASS = "locos attention dla wu contrastive window headkv-r2 srh qr".split()  # noqa: SIM905
# They count ranks, which a rounding error can swap; so a few heads may differ.
_COUNTING = ("wu", "contrastive", "headkv-r2")


@dataclass
class Timing:
    product: float = 0
    baseline: float = 0
    # Jobs of the plain loop: all that it would do, those that it did, and what they showed.
    jobs: int = 0
    checks: Counter = field(default_factory=Counter)

    def __add__(self, other):
        return Timing(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def ratio(self):
        return self.baseline / self.product


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.clock = time.process_time if options.cpu_time else time.perf_counter
        self.source = Source(options.model, device=options.device)
        self.tokenizer = self.source.tokenizer()
        self.model, self.plain = self.source.model(), self.source.model()
        self.lengths = (options.length, options.length * 3 // 2)
        ids = torch.zeros(1, options.length, dtype=torch.long, device=self.plain.device)
        with torch.inference_mode():
            self.plain(ids, logits_to_keep=1)

    def count(self, trials):
        return max(round(trials * self.options.scale), 1)

    def grid(self, seed, detectors=("locos",), trials=40):
        source = workloads.grid(
            self.folder, lengths=self.lengths, trials=self.count(trials), seed=seed
        )
        return self.detection(source, detectors)

    def builtin(self, seed, needles=None, detectors=("locos",)):
        trials, length = self.count(4 * (needles or 8)), self.options.length
        source = workloads.builtin(lengths=length, trials=trials, seed=seed, needles=needles)
        return self.detection(source, detectors)

    def detection(self, source, detectors):
        timing = Timing()
        with verified(self.model) as engine:
            scorer, trials = self._scorer(Runner.of(engine, self.tokenizer), source, detectors)
            results = self._product(timing, scorer.score, trials)
        self._detect_plainly(timing, scorer.rules, trials, results, detectors)
        return timing

    def sweep(self, seed, scope="all", on_grid=False, controls=False):
        """LOCOS, Wu, bottom and random heads at five values of k, after an untimed detection.

        The intact model is timed too. Its ``controls`` have other contexts, and are optional.
        """
        run, timing = tempfile.mkdtemp(dir=self.folder), Timing()
        sizes = {"lengths": 300, "ablation_lengths": self.options.length, "seed": seed}
        sizes |= {"trials": self.count(16), "ablation_needles": None if on_grid else 8}
        probes = {"probes": workloads.needles(self.folder)} if on_grid else workloads.EASY
        request = read_request(None, probes | sizes | {"forced": True})
        self._job(run, run_detection, *request)
        options = {"heads": "locos,wu,bottom,random", "k": self.options.k, "draws": 1}
        options |= {"trials": self.count(8), "scope": scope}
        with self._opened(run) as space:
            self._means(space)
        with (
            nullcontext() if controls else mock.patch.object(TaskSet, "_controls", return_value=[])
        ):
            self._product(timing, self._job, run, run_ablation, AblateSettings.of(**options))
            with self._opened(run) as space:
                self._ablate_plainly(timing, space, AblateSettings.of(**options))
        return timing

    def standard(self, seed):
        """The preset at its full lengths, with a share of the trials. Loading is left out.

        So are the fitted detectors and keep-only, which the plain loop does not have.
        """

        def cut(options, name):
            return {**options, name: max(round(options[name] * self.options.standard_share), 1)}

        whole, run, timing = PRESETS["standard"], tempfile.mkdtemp(dir=self.folder), Timing()
        sweeps = tuple(cut(sweep, "default_trials") for sweep in whole.sweeps)
        detect = cut(whole.detect, "most_trials")
        preset = replace(whole, detect=detect, sweeps=sweeps, short_length=None, sufficiency=False)
        with mock.patch.dict(PRESETS, standard=preset):
            self._product(timing, self._job, run, run_study, "standard", {"seed": seed}, {})
        with self._opened(run) as space:
            detectors = space.run.settings.detectors
            scorer, trials = self._scorer(space.load_runner(), space.source, detectors)
            done = trials[: space.run.detection.trials]
            # The plain loop cannot stop early, and is not charged for the pilot or calibration.
            repeats = len(trials) / len(done)
            self._detect_plainly(timing, scorer.rules, done, scorer.score(done), detectors, repeats)
            for settings in preset.ablations({"scope": preset.scope}, space.run.settings.probes):
                self._ablate_plainly(timing, space, settings)
        return timing

    def unrelated(self, seed, forced):
        """One question of each context, against a forward pass that only gives the last logits."""
        sizes = {"lengths": self.options.length, "trials": 4 * self.count(6), "needles": 4}
        source, timing = workloads.builtin(**sizes, seed=seed, forced=forced), Timing()
        with verified(self.model) as engine:
            scorer, trials = self._scorer(Runner.of(engine, self.tokenizer), source, ["locos"])
            trials = trials[::4]
            self._product(timing, scorer.score, trials)
        self.plain.set_attn_implementation("sdpa")
        started = self.clock()
        for trial in trials:
            ids = torch.tensor([trial.tokens], device=self.plain.device)
            with torch.inference_mode():
                float(self.plain(ids, use_cache=False, logits_to_keep=1).logits[0, 0, 0])
        timing.baseline, timing.jobs = self.clock() - started, len(trials)
        return timing

    def total(self, seed):
        """locos-total against the product's own locos. Forced, so that every trial is scored."""
        sizes = {"lengths": self.options.length, "trials": self.count(32)}
        source, total, direct = (
            workloads.builtin(**sizes, seed=seed, forced=True),
            Timing(),
            Timing(),
        )
        with verified(self.model) as engine:
            for timing, detector in ((total, "locos-total"), (direct, "locos")):
                scorer, trials = self._scorer(Runner.of(engine, self.tokenizer), source, [detector])
                self._product(timing, scorer.score, trials)
        return Timing(total.product, direct.product, len(trials))

    def _opened(self, run):
        loading = {"name": self.source.name, "device": self.options.device}
        return workspace(Path(run), loading, model_of_run=False)

    def _job(self, run, job, *arguments):
        with self._opened(run) as space:
            job(space, *arguments)
            update_report(space.run, create=job is run_study)

    def _scorer(self, runner, source, detectors):
        encoder = runner.encoder()
        rules = runner.with_eos(source.rules(encoder))
        trials = encoder.encode_all(source.probes("detection", encoder, source.trial_count))
        return Scorer(runner, DetectorList.of(detectors), rules, source.settings.forced), trials

    def _means(self, space):
        calibration = space.source.calibration(space.load_runner().encoder())
        return space.load_runner().means(calibration, AblateSettings().template)

    def _product(self, timing, work, *arguments):
        started = self.clock()
        result = work(*arguments)
        timing.product += self.clock() - started
        return result

    def _detect_plainly(self, timing, rules, trials, results, detectors, repeats=1):
        def check(trial, result, detector):
            plain = baseline.detect(self.plain, rules, trial, detector)
            if plain is None or detector not in result.scores:
                return "gates" if plain is None and detector not in result.scores else None
            off = (plain.cpu() - torch.tensor(result.scores[detector])).abs()
            wrong = (off > self.options.tolerance * plain.abs().max().cpu()).float().mean()
            return "scores" if wrong <= 0.01 * (detector in _COUNTING) else None

        pairs = list(zip(trials, results, strict=True))
        groups = [[(t, partial(check, t, r, d)) for t, r in pairs] for d in detectors]
        self._plainly(timing, groups, repeats)

    def _ablate_plainly(self, timing, space, settings):
        run, means, groups = space.run, self._means(space), []
        sets = {(s.heads, s.k, s.draw): list(map(as_head, s.ablated)) for s in run.ablated_heads()}
        outputs = run.ablation_outputs()

        def check(rules, trial, output):
            heads = sets.get((output.heads, output.k, output.draw), [])
            first = trial.context if "+question" in output.mode else 0
            plain = baseline.answer(self.plain, rules, trial, heads, means, first)
            return "replies" if plain == output.output else None

        for load in TaskSet(settings, run.settings).workloads(
            space.source, space.load_runner().encoder()
        ):
            rules = space.load_runner().with_eos(load.rules)
            trials = {t.probe.id: t for t in rules.encoder.encode_all(load.probes)}
            own = [(trials[o.id], o) for o in outputs if o.task == load.name]
            groups.append([(trial, partial(check, rules, trial, o)) for trial, o in own])
        self._plainly(timing, groups)

    def _plainly(self, timing, groups, repeats=1):
        """Plain jobs share nothing, so a sample of each group stands for it, by prompt tokens."""
        every = sum(map(len, groups))
        for jobs in groups:
            size = min(max(self.options.sample * len(jobs) // every, 1), len(jobs))
            sample = random.Random(len(timing.checks) + timing.jobs).sample(jobs, size)
            started = self.clock()
            timing.checks.update(check() or "DIFFERENT" for _, check in sample)
            all_tokens, timed = (sum(len(t.tokens) for t, _ in each) for each in (jobs, sample))
            timing.baseline += (self.clock() - started) * repeats * all_tokens / timed
            timing.jobs += round(len(jobs) * repeats)


ROWS = {
    "grid": Bench.grid,
    "builtin": Bench.builtin,
    "builtin-4-needles": partial(Bench.builtin, needles=4),
    "one-pass": partial(Bench.grid, detectors=ONE_PASS, trials=20),
    "one-pass-builtin": partial(Bench.builtin, detectors=ONE_PASS),
    "sweep": Bench.sweep,
    "sweep-question": partial(Bench.sweep, scope="question"),
    "sweep-question-controls": partial(Bench.sweep, scope="question", controls=True),
    "sweep-question-grid": partial(Bench.sweep, scope="question", on_grid=True),
    "standard": Bench.standard,
    "unrelated": partial(Bench.unrelated, forced=False),
    "unrelated-forced": partial(Bench.unrelated, forced=True),
    "locos-total": Bench.total,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-style model")
    add("--device")
    add("--length", type=int, default=1000, help="tokens; the grid also has 1.5 times as many")
    add("--k", default="1,5,10,20,50")
    add("--rounds", type=int, default=2, help="turns of each side, each on other trials")
    add("--scale", type=float, default=1, help="a factor on the numbers of trials")
    add("--standard-share", type=float, default=0.2, help="of the preset's trials, in one round")
    add("--sample", type=int, default=9, help="plain jobs that are run in a turn")
    add("--tolerance", type=float, default=1e-3, help="as a share of the largest score")
    add("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args(arguments)
    quieten()
    differing = 0
    with ExitStack() as held, warnings.catch_warnings(action="ignore"):
        bench = Bench(options, Path(held.enter_context(tempfile.TemporaryDirectory())))
        # The baseline gets the product's matrix kernel, so that a ratio counts saved work alone.
        held.enter_context(wide_products(bench.plain))
        held.enter_context(mock.patch.object(Source, "model", lambda _: bench.model))
        threads = f"{torch.get_num_threads()} threads, {platform.machine()}"
        print(f"{options.model}, {bench.model.dtype} on {bench.model.device}, {threads}\n")
        print("| work | product | baseline | ratio | by round | plain jobs | found equal |")
        print("|---|--:|--:|--:|---|--:|---|")
        for name in options.rows:
            seeds = range(1 if name == "standard" else options.rounds)
            turns = [ROWS[name](bench, seed) for seed in seeds]
            total = sum(turns, Timing())
            differing += total.checks["DIFFERENT"]
            cells = [
                name,
                f"{total.product:.1f} s",
                f"{total.baseline:.1f} s",
                f"{total.ratio:.2f}",
            ]
            cells += [", ".join(f"{turn.ratio:.2f}" for turn in turns), str(total.jobs)]
            cells.append(", ".join(f"{count} {what}" for what, count in total.checks.items()))
            print(f"| {' | '.join(cells)} |", flush=True)
    if differing:
        sys.exit(f"{differing} results differ from the plain loop's.")


if __name__ == "__main__":
    main()
