"""Fitting locos-circuit's mask. Each context is read once, and only the later rows have a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from locos._detectors.fitted import gates_at
from locos._model.answering import divergence
from locos._model.edits import Hide
from locos._model.engine import Backoff
from locos._model.gradients import strength_gradients
from locos._model.observing import Capture, logits_of
from locos._model.prefix_cache import PrefixCache
from locos._names import CIRCUIT
from locos._progress import Advance
from locos._run.journal import content_key
from locos._run.runner import Runner
from locos._text.batching import BatchLimits, make_batches
from locos._text.encoding import Trial

SEEDS, STEPS = 2, 96
# In a step, each seed is given this many trials, each with a size of its own.
TRIALS_A_STEP = 4
_RATE, _MOMENTUM, _SQUARES = 0.3, 0.8, 0.98
# The contexts that are cached together. Fixed, so that free memory does not change the result.
_TOGETHER = BatchLimits(4096, 64)


def step_count(trials: int) -> int:
    return max(STEPS, trials // 2)


def learn_masks(
    runner: Runner, trials: Sequence[Trial], replies: Sequence[Sequence[int]], seed: int
) -> np.ndarray:
    """[seeds, heads]: the mean gates of the masks that keep the predictions along the replies."""
    fit = _Fit(runner, [trial.for_blinding for trial in trials], replies, seed)
    # Steps depend on each other and are small, so further GPUs would not speed them up.
    found = fit.run().numpy().tobytes() if runner.ranks.leads else b""
    return np.frombuffer(runner.ranks.gather(found)[0]).reshape(SEEDS, -1)


class _Fit:
    """Adam on each seed's scores. The journal has its state after every step."""

    def __init__(
        self, runner: Runner, trials: Sequence[Trial], replies: Sequence[Sequence[int]], seed: int
    ) -> None:
        self._runner, self._trials, self._replies, self._seed = runner, trials, replies, seed
        self._heads = runner.engine.structure.shape.heads
        marked = [(trial.tokens, trial.hidden, trial.context) for trial in trials]
        self._key = content_key(CIRCUIT, marked, replies, seed, STEPS)
        # The scores, and the running means of their gradient and of its square.
        fresh = {"state": np.zeros((3, SEEDS, len(self._heads))), "step": np.zeros(1)}
        stored = runner.journal.get_arrays(self._key) or fresh
        self._state, self._step = torch.tensor(stored["state"]), int(stored["step"][0])
        self._batches = make_batches([trial.tokens for trial in trials], _TOGETHER)
        steps = step_count(len(trials))
        shares = (max(round(steps * len(batch) / len(trials)), 1) for batch in self._batches)
        self._bounds = [*accumulate(shares, initial=0)]

    def run(self) -> Tensor:
        with self._runner.progress("Learning the mask", self._bounds[-1] - self._step) as advance:
            for batch, (_, end) in zip(self._batches, pairwise(self._bounds), strict=True):
                if self._step < end:
                    work = partial(self._fit_batch, end, advance)
                    Backoff(self._runner.engine).run([batch], work, len)
        quantiles = torch.linspace(0, 1, 16)
        return torch.stack([gates_at(own, quantiles).mean(0) for own in self._state[0]])

    def _fit_batch(self, end: int, advance: Advance, batches: Sequence[Sequence[int]]) -> None:
        cache = self._runner.engine.prefix_cache()
        examples = [*self._read(cache, batches[0])]
        while self._step < end:
            self._update(self._gradient(cache, examples))
            saved = {"state": self._state.numpy().copy(), "step": np.array([self._step])}
            self._runner.journal.put_arrays(self._key, saved)
            advance(1)

    def _read(self, cache: PrefixCache, batch: Sequence[int]) -> Iterator[tuple[Capture, Hide]]:
        """Each trial's rows, whose objective is their KL from the intact model, and its edit."""
        trials, replies = [self._trials[i] for i in batch], [self._replies[i] for i in batch]
        contexts = [trial.tokens[: trial.context] for trial in trials]
        parts = cache.read(contexts, [*map(len, contexts)])
        prefixes = [prefix for part in parts for prefix in part.values()]
        captures = [
            Capture(prefix, (*trial.tokens[trial.context :], *reply[:-1]), reply)
            for prefix, trial, reply in zip(prefixes, trials, replies, strict=True)
        ]
        for capture, intact, trial in zip(
            captures, logits_of(cache, captures), trials, strict=True
        ):
            yield replace(capture, objective=partial(_kl, intact)), Hide(self._heads, trial.hidden)

    def _gradient(self, cache: PrefixCache, examples: Sequence[tuple[Capture, Hide]]) -> Tensor:
        rng, scores = np.random.default_rng([self._seed, self._step]), self._state[0].clone()
        drawn = [examples[at] for at in rng.integers(len(examples), size=SEEDS * TRIALS_A_STEP)]
        # One size from each equal part of their distribution.
        quantiles = (np.arange(TRIALS_A_STEP) + rng.random((SEEDS, TRIALS_A_STEP))) / TRIALS_A_STEP
        with torch.enable_grad():
            pairs = zip(scores.requires_grad_(), torch.tensor(quantiles), strict=True)
            blindness = 1 - torch.cat([gates_at(own, at) for own, at in pairs])
        strengths = blindness.detach().float().to(self._runner.engine.hook.device)
        edits = [replace(e, strength=own) for (_, e), own in zip(drawn, strengths, strict=True)]
        with cache.scratch():
            found = strength_gradients(self._runner.engine, cache, [c for c, _ in drawn], edits)
        return torch.autograd.grad(blindness, scores, found.double())[0]

    def _update(self, gradient: Tensor) -> None:
        scores, mean, square = self._state
        rate = _RATE * min(2 * (1 - self._step / self._bounds[-1]), 1)
        self._step += 1
        mean.lerp_(gradient, 1 - _MOMENTUM)
        square.lerp_(gradient.square(), 1 - _SQUARES)
        size = (square / (1 - _SQUARES**self._step)).sqrt()
        # Plain Adam would move the many heads that hardly matter as fast as the few that do.
        size += size.square().mean(1, keepdim=True).sqrt() + 1e-30
        scores -= rate * mean / (1 - _MOMENTUM**self._step) / size


def _kl(intact: Tensor, logits: Tensor, _reply: Sequence[int]) -> Tensor:
    return divergence(intact, logits).sum()
