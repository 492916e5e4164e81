"""The effect of each head on an answer: by gradients, and by the patching that they estimate.

For a ``Capture``, the context is prefilled once, with no graph. Only the rows that continue it run
forward and backward, so the cost hardly depends on its length. ``Corruption`` and
``head_gradients`` cover every row from the needle on, a chunk at a time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from transformers import DynamicCache

from locos._errors import UnsupportedModelError
from locos._model.attention import AttentionCall, hooked_attention
from locos._model.edits import Edit, Means, Replace, SwapQueries
from locos._model.engine import Engine, is_out_of_memory
from locos._model.kernels import Layout
from locos._model.modules import (
    Layer,
    ModuleCall,
    first_tensor,
    hooked,
    is_quantised,
)
from locos._model.observing import Capture, Rows, groups, rebuild, run_rows, slices
from locos._model.prefix_cache import Prefix, PrefixCache, Tokens, chunk_size, skipping
from locos._model.replica import memo, replica
from locos._model.structure import require_finite
from locos._names import Ablation

# A row's graph takes several times the memory of a row that is only run forward.
_GRAPH_OVER_FORWARD = 4
_ALL_ROWS = 1 << 30

# One number from the logits of a capture's last rows, which predict its targets.
Objective = Callable[[Tensor, Sequence[int]], Tensor]


Metric = Callable[[Tensor], Tensor]

# Steps of a finite difference, relative to the input, in full and in low precision. One that fits
# is enough, since any single step may cross a discontinuity of an MoE router or of rounding.
_SMALL_STEPS, _LARGE_STEPS = (1e-3, 3e-4, 3e-3), (1.0, 1.0, 1.0)
_TOLERANCE = 0.1


def log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    """The mean of log p / (1 - p), whose gradient does not vanish where the model is sure."""
    return token_log_odds(logits, targets).mean()


def token_log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    picked = torch.tensor(targets, device=logits.device)[:, None]
    return logits.gather(1, picked)[:, 0] - logits.scatter(1, picked, -torch.inf).logsumexp(1)


def objectives(
    cache: PrefixCache, captures: Sequence[Capture], objective: Objective = log_odds
) -> Tensor:
    """Each capture's objective, from one forward call."""
    _, logits = run_rows(cache, captures)
    pairs = zip(logits, captures, strict=True)
    found = torch.stack([(c.objective or objective)(x, c.targets) for x, c in pairs])
    require_finite(found.detach(), "logits")
    return found


def observe_effects(
    engine: Engine, cache: PrefixCache, captures: Sequence[Capture], most_rows: int = _ALL_ROWS
) -> None:
    """As ``Engine.observe``, with the readout "total": the gradient of the targets' mean log-odds.

    Here the targets belong to a capture's last rows, and it is handed ``most_rows`` at a time.
    """
    for group in groups(cache, captures, _GRAPH_OVER_FORWARD):
        _backward(engine, cache, group, log_odds, [], most_rows)


def strength_gradients(
    engine: Engine,
    cache: PrefixCache,
    captures: Sequence[Capture],
    edits: Sequence[Edit],
    objective: Objective = log_odds,
) -> Tensor:
    """[captures, heads]: with each capture under its edit, the gradient of each head's strength.

    Captures with a ``read`` are handed their rows too.
    """
    ones = torch.ones(len(edits[0].heads), device=engine.hook.device)
    strengths = [(ones * edit.strength).detach().requires_grad_() for edit in edits]
    edited = [
        capture.edited(replace(edit, strength=strength))
        for capture, edit, strength in zip(captures, edits, strengths, strict=True)
    ]
    found: list[Tensor] = []
    for group in groups(cache, edited, _GRAPH_OVER_FORWARD):
        found += _backward(engine, cache, group, objective, strengths[len(found) :][: len(group)])
    gradients = torch.stack(found).cpu()
    require_finite(gradients, "gradients")
    return gradients


class AblationEffects(NamedTuple):
    """Each is [captures, heads]."""

    # The estimated drop in the targets' log-odds.
    effects: Tensor
    # The attention on the needle, as a mean over the rows.
    attention: Tensor


def estimate_ablation_effects(
    engine: Engine,
    cache: PrefixCache,
    captures: Sequence[Capture],
    needles: Sequence[Sequence[int]],
    ablation: Ablation,
    means: Means | None,
) -> AblationEffects:
    """What ablating each head in the captured rows would do, to first order in its output.

    Of ``ablation``, only the mode counts. A head that is ablated already has no effect.
    """
    every = Replace.of(replace(ablation, heads=tuple(engine.structure.shape.heads)), means)
    edits: list[Any] = [replace(every, strength=0.0)] * len(captures)
    if every.hook_point != "output":
        queries: Sequence[Any] = [None] * len(captures)
        if every.means:
            queries = _rotated_means(engine, cache, captures, every)
        edits = [SwapQueries(every.heads, own, strength=0.0) for own in queries]
    masses: list[list[Tensor]] = [[] for _ in captures]

    def note(mass: list[Tensor], needle: Callable[..., Tensor], rows: Rows) -> None:
        on_needle = rows.alpha[..., needle(rows.alpha.device)]
        mass.append(on_needle.sum(-1).mean(-1).to(engine.hook.device))

    reading = [
        replace(capture, read=partial(note, mass, functools.cache(torch.tensor(needle).to)))
        for capture, mass, needle in zip(captures, masses, needles, strict=True)
    ]
    effects = -strength_gradients(engine, cache, reading, edits)
    return AblationEffects(effects, torch.stack([*map(torch.cat, masses)]).cpu())


def _rotated_means(
    engine: Engine, cache: PrefixCache, captures: Sequence[Capture], every: Replace
) -> list[dict[int, Tensor]]:
    """By capture and layer, the mean queries after RoPE, recorded in a pass under the ablation."""
    found: list[dict[int, Tensor]] = []

    def keep(group: Sequence[Capture], call: AttentionCall) -> None:
        for queries, rows in zip(found[-len(group) :], slices(group), strict=True):
            queries[engine.hook.layers[call.module].index] = call.query[:, :, rows].clone()

    for group in groups(cache, [capture.edited(every) for capture in captures]):
        found += [{} for _ in group]
        with engine.hook.observing(partial(keep, group)):
            run_rows(cache, group)
    return found


def _backward(
    engine: Engine,
    cache: PrefixCache,
    captures: Sequence[Capture],
    objective: Objective,
    strengths: Sequence[Tensor],
    most_rows: int = _ALL_ROWS,
) -> Sequence[Tensor]:
    """The gradients of the strengths, from one pass in which the captures also get their rows."""
    calls: list[AttentionCall] = []
    reading = [
        (c, c.read, rows) for c, rows in zip(captures, slices(captures), strict=True) if c.read
    ]
    with (
        _differentiating(engine),
        # A recurrent layer overwrites the state that its gradient needs.
        nullcontext() if cache.can_truncate else allow_mutation_on_saved_tensors(),
        engine.hook.observing(calls.append) if reading else nullcontext(),
    ):
        # The texts do not see each other, so one backward pass gives each its own gradient.
        total = objectives(cache, captures, objective).sum()
        gradients = torch.autograd.grad(total, [*(call.output for call in calls), *strengths])
    for call, gradient in zip(calls, gradients, strict=False):
        layer = engine.hook.layers[call.module]
        for capture, read, rows in reading:
            for first in range(0, len(capture.tokens), most_rows):
                part = slice(first, first + most_rows)
                directions = {"total": gradient[0, rows][part].float}
                read(rebuild(layer, call, rows, capture.length, directions, part))
    return gradients[len(calls) :]


class Corruption:
    """A prompt whose needle is overwritten with ``blank``, and the clean prompt's head outputs."""

    def __init__(
        self, engine: Engine, tokens: Sequence[int], needle: Sequence[int], blank: int, gold: int
    ) -> None:
        self.gold = gold
        # Before the needle the two runs are the same, so only the rows from it on can matter.
        self._engine, self._first, hidden = engine, needle[0], set(needle)
        self._tokens = [blank if at in hidden else token for at, token in enumerate(tokens)]
        self._cached: tuple[PrefixCache, Prefix] | None = None
        self._clean = self._head_outputs(tokens[self._first :])

    def each_head_restored(self) -> Iterator[Tensor]:
        """Activation patching. The last logits: corrupt, then with each head in turn made clean."""
        structure, ending = self._engine.structure, self._tokens[self._first :]
        self._prefilled()  # Before any hook is on.
        # By block, its result on each chunk. A patch changes nothing in the blocks below it.
        results: dict[Any, list[Any]] = {block: [] for block in structure.blocks}
        recorded = structure.blocks[:-1] if self._engine.reuses_layers else []
        with hooked(recorded, lambda block, *call: results[block].append(call[-1])):
            unchanged = self._run(ending)
        yield unchanged
        for layer, clean in zip(structure.layers, self._clean, strict=True):
            below = recorded[: layer.index]
            for head in range(layer.heads):
                with self._visiting(layer, partial(_restore, clean, head)):
                    logits = self._run(ending, below, results[below[-1]] if below else ())
                yield logits

    def gradients(self, metric: Metric) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For attribution patching, in chunks: layer, clean output, corrupt output and gradient."""
        self._cached = None  # Free it: ``head_gradients`` builds a cache of its own.
        for part in head_gradients(self._engine, self._tokens, metric, self._first):
            layers = zip(self._clean, part.outputs, part.gradients, strict=True)
            for layer, (clean, corrupt, gradient) in enumerate(layers):
                rows = clean[part.first - self._first :][: len(corrupt)].to(corrupt.device)
                yield layer, rows.float(), corrupt.float(), gradient.float()

    def _prefilled(self) -> tuple[PrefixCache, Prefix]:
        """The tokens before the needle."""
        if self._cached is None:
            cache = self._engine.prefix_cache()
            self._cached = cache, cache.prefill([self._tokens[: self._first]])[0]
        return self._cached

    def _head_outputs(self, ending: Tokens) -> list[Tensor]:
        """By attention layer, [the ending's rows, heads, width], on the CPU."""
        layers = self._engine.structure.layers
        kept: dict[int, Tensor] = {}

        def keep(index: int, rows: slice, by_head: Tensor) -> None:
            if index not in kept:
                kept[index] = torch.zeros(len(ending), *by_head.shape[1:], dtype=by_head.dtype)
            kept[index][rows] = by_head.cpu()

        self._prefilled()  # Before any hook is on.
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._visiting(layer, partial(keep, layer.index)))
            self._run(ending)
        return [kept[layer.index] for layer in layers]

    def _run(
        self, ending: Tokens, skipped: Sequence[Any] = (), results: Sequence[Any] = ()
    ) -> Tensor:
        """The last logits. The ``skipped`` blocks return ``results``, one for each chunk."""
        size = len(ending) if self._engine.rereads else chunk_size(self._engine.hook)
        cache, prefix = self._prefilled()
        for chunk, begin in enumerate(range(0, len(ending), size)):
            with skipping(skipped, results[chunk] if skipped else None):
                (prefix,), (logits,) = cache.extend([prefix], [ending[begin:][:size]], [1])
        cache.rewind()
        return logits[-1]

    def _visiting(
        self, layer: Layer, visit: Callable[[slice, Tensor], None]
    ) -> AbstractContextManager[None]:
        """Show ``visit`` which of the ending's rows a call holds, and their outputs."""

        def on_call(by_head: Tensor) -> None:
            layout, rows = self._engine.hook.layout, by_head.shape[1]
            assert layout is not None
            # Negative if the cache reruns tokens from before the needle.
            at = int(layout.positions[-rows]) - self._first
            visit(slice(max(at, 0), at + rows), by_head[0, max(-at, 0) :])

        return layer.output.visiting(on_call)


def _restore(clean: Tensor, head: int, rows: slice, by_head: Tensor) -> None:
    by_head[:, head] = clean[rows, head].to(by_head)


@dataclass(frozen=True)
class Gradients:
    """For the rows from position ``first`` on, by attention layer: [rows, heads, width]."""

    first: int
    # The input of the output projection, and the metric's gradient with respect to it.
    outputs: list[Tensor]
    gradients: list[Tensor]


def head_gradients(
    engine: Engine, tokens: Tokens, metric: Metric, first: int
) -> Iterator[Gradients]:
    """The gradient of ``metric`` at every head's output in the rows from ``first`` on, in parts.

    ``metric`` makes a scalar of the last row's logits. The text is differentiated a chunk at a
    time, from its end. A chunk reaches later ones only through its keys and values, so their
    gradients are all that is carried, and one chunk's graph all that is held.
    """
    text = _ChunkedBackward(engine, tokens)
    if not engine.shares_cache:
        # A recurrent state would carry gradient between chunks unseen, so there is only one.
        whole = text.differentiate(0, len(tokens), metric)
        outputs, gradients = ([t[first:] for t in ts] for ts in (whole.outputs, whole.gradients))
        yield Gradients(first, outputs, gradients)
        return
    size = chunk_size(engine.hook)
    chunks = [(max(end - size, first), end) for end in range(len(tokens), first, -size)]
    text.read(chunks[0][0], size)
    for begin, end in chunks:
        yield text.differentiate(begin, end, metric if end == len(tokens) else None)


class _ChunkedBackward:
    """Backpropagation through one text, a chunk at a time from its end."""

    def __init__(self, engine: Engine, tokens: Tokens) -> None:
        self._engine, self._tokens = engine, tokens
        self._cache: Any = DynamicCache() if engine.shares_cache else None
        # The later chunks' gradient with respect to each layer's keys and values.
        self._carried: list[Tensor] = []

    def read(self, end: int, size: int) -> None:
        for begin in range(0, end, size):
            self._forward(begin, min(begin + size, end))

    def differentiate(self, begin: int, end: int, metric: Metric | None) -> Gradients:
        outputs: list[Tensor] = []
        zeros: list[Tensor] = []
        attended: list[Tensor] = []

        def add_zeros(by_head: Tensor) -> None:
            zeros.append(torch.zeros_like(by_head[0], requires_grad=True))
            by_head.add_(zeros[-1])
            outputs.append(by_head[0].detach())

        with _differentiating(self._engine), ExitStack() as hooks:
            for layer in self._engine.structure.layers:
                hooks.enter_context(layer.output.visiting(add_zeros))
            if self._cache is not None:
                self._truncate(begin)
                hook = self._engine.hook
                hooks.enter_context(hook.observing(lambda x: attended.extend((x.key, x.value))))
            logits = self._forward(begin, end)
            found = torch.autograd.grad(
                [metric(logits)] if metric else attended,
                [*zeros, *attended],
                None if metric else [carried[:, :, :end] for carried in self._carried],
                # The last layer's earlier rows affect nothing.
                materialize_grads=metric is None,
            )
        self._carried = list(found[len(zeros) :])
        return Gradients(begin, outputs, list(found[: len(zeros)]))

    def _forward(self, begin: int, end: int) -> Tensor:
        tokens, layout = list(self._tokens[begin:end]), Layout(torch.arange(end))
        return self._engine.hook.forward(tokens, self._cache, layout)[0]

    def _truncate(self, length: int) -> None:
        for layer in self._cache.layers:
            if layer.get_seq_length():
                layer.keys = layer.keys.detach()[..., :length, :]
                layer.values = layer.values.detach()[..., :length, :]


def gradient_fault(engine: Engine) -> str:
    """Why the model's gradients cannot be relied on. Empty if they can.

    Rounding or a kernel with no backward pass can cut a path without an error. A test of the whole
    model would lose that in the noise of 16 bits, so each module is tested by itself.
    """
    return memo(engine.memos, "gradients", partial(_fault, engine))


def require_gradients(engine: Engine) -> None:
    if fault := gradient_fault(engine):
        raise UnsupportedModelError(
            f"This needs gradients, but {fault}. Load it unquantised, outside inference mode and "
            "without hooks or wrappers that stop gradients."
        )


@contextmanager
def _differentiating(engine: Engine) -> Iterator[None]:
    require_gradients(engine)
    with torch.enable_grad():
        yield


def _fault(engine: Engine) -> str:
    # A new replica, so that the caller's hooks and edits do not apply.
    model, calls = replica(engine.hook.model), list[ModuleCall]()
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, *call: object) -> None:
        # Skip modules that run without gradients by design, such as a sparse attention's indexer.
        if torch.is_grad_enabled():
            calls.append(ModuleCall(module, *call))  # type: ignore[arg-type]

    is_precise = engine.structure.tolerance < _SMALL_STEPS[0]
    try:
        with torch.enable_grad(), hooked_attention(model) as hook:
            with hooked(names, record):
                hook.sample_logits(4)
            if not any(call.module is model.get_output_embeddings() for call in calls):
                return "its forward switches them off"
            wrong = next(
                (call for call in calls if not _gradient_matches(call, is_precise=is_precise)), None
            )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "its backward pass fails: " + str(error).partition("\n")[0]
    return f"the gradient of {names[wrong.module]} does not match its output" if wrong else ""


def _gradient_matches(call: ModuleCall, *, is_precise: bool) -> bool:
    """Compare a module's gradient with a finite difference.

    In low precision that is too noisy, so any nonzero gradient passes, unless it is quantised.
    """
    given = call.input
    if not all(x is not None and x.is_floating_point() for x in (given, call.output)):
        return True
    assert given is not None
    generator = torch.Generator().manual_seed(0)
    for size in _SMALL_STEPS if is_precise else _LARGE_STEPS:
        start = given.detach().requires_grad_()
        # Towards 0, since a quantised projection may clip what is larger.
        nudge = -size * torch.rand(given.shape, generator=generator).to(given) * given.detach()
        output = _output(call, start)
        change = (_output(call, start.detach() + nudge) - output).detach()
        if change.float().norm() <= size / 100 * output.detach().float().norm():
            return True  # Its output hardly depends on this input.
        if not output.requires_grad:
            return False
        (gradient,) = torch.autograd.grad(output, start, change, materialize_grads=True)
        # change . J nudge over change . change, which is 1 for the true J.
        ratio = float((gradient.float() * nudge).sum()) / float(change.float().square().sum())
        must_match = is_precise or is_quantised(call.module)
        if abs(ratio - 1) < _TOLERANCE if must_match else ratio != 0:
            return True
    return False


def _output(call: ModuleCall, given: Tensor) -> Tensor:
    output = first_tensor(call.with_input(given.clone()).repeat())
    assert output is not None
    return output
