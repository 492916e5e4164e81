"""Checking, on the model at hand, that what we measure is what it computes.

``verified`` is the way to get an ``Engine``. A failed check refuses the model. A shortcut, such as
a shared KV cache, is turned on only if it reproduces the model's own logits.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from locos._errors import LocosError, UnsupportedModelError
from locos._heads import Head
from locos._model.attention import attending_as, attending_with, attention_name, hooked_attention
from locos._model.decoding import FALSE_LENGTH, BatchCache
from locos._model.edits import replacing
from locos._model.engine import Engine, is_out_of_memory
from locos._model.hybrid_cache import HybridPrefixCache
from locos._model.intervening import holding, open_edits
from locos._model.kernels import Layout
from locos._model.loading import input_device, require_sound_device
from locos._model.modules import (
    Layer,
    bias_vector,
    hooked,
    recording,
    relative_error,
    sample_tokens,
    uncompiled,
)
from locos._model.observing import Capture, Rows
from locos._model.prefix_cache import GrowingCache, PrefixCache, Reuse, TreePrefixCache
from locos._model.replica import ModuleName, map_modules, memo, memos_of, replica
from locos._model.structure import NotFiniteError, discover, require_finite, unwrap
from locos._names import Ablation
from locos._text.batching import BatchLimits

# The tokens in a quick check, and the widest sliding window that a thorough check exceeds.
_SHORT, _LONGEST = 16, 4200
# The logits of this many last tokens are compared.
_ROWS = 3
# Cache layers with plain keys and values, or none. By name, as not every release has them all.
_SHAREABLE = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_BATCHABLE = _SHAREABLE | {
    f"LinearAttention{kind}Layer" for kind in ("", "AndFullAttention", "AndSlidingWindowAttention")
}


@dataclass(frozen=True)
class Check:
    name: str
    # Relative to the size of what was compared.
    error: float
    tolerance: float
    # What a failure means.
    cause: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@contextmanager
def verified(
    model: nn.Module,
    *,
    thorough: bool = False,
    report: Callable[[Check], None] | None = None,
    decodes: bool = True,
) -> Iterator[Engine]:
    """An engine on a replica of the model, or a refusal.

    The checks run once for as long as the model stays as it is, and always for a ``report``.
    ``thorough`` uses a text longer than the sliding window. The engine applies the edits of the
    user's open ``with`` blocks. One with scope="decode" is refused, or ignored if not ``decodes``.
    """
    try:
        original = unwrap(model)
        # A cache that was filled in inference mode could not be differentiated through.
        with uncompiled(), torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
            _unpack(original)
            memos, outer = memos_of(original), replica(model)
            inner = unwrap(outer)
            undo.enter_context(_resetting_dynamic_rope(inner))
            if str(attention_name(inner)).startswith("locos"):  # Set by an open ``with`` block.
                undo.enter_context(attending_with(inner, "eager"))
            verify = partial(_verify, outer, inner, thorough, report)
            key = "verified", type(model).__name__, thorough
            unbound, fused = verify() if report else memo(memos, key, verify)
            structure = map_modules(unbound.structure, dict(inner.named_modules()).__getitem__)
            if edits := open_edits(original, decodes=decodes):
                undo.enter_context(replacing(structure.layers, [(e, slice(None)) for e in edits]))
                memos = memo(memos, tuple(edit.key for edit in edits), dict)
            hook = undo.enter_context(hooked_attention(inner))
            hook.fused, hook.layers = fused, {layer.attention: layer for layer in structure.layers}
            yield replace(unbound, hook=hook, structure=structure, memos=memos)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"Cannot measure {type(model).__name__}. {error}") from error
    except NotFiniteError as error:
        raise LocosError(f"{error} Nothing was averaged in. {_why_not_finite(model)}") from error


def _why_not_finite(model: nn.Module) -> str:
    for name, weight in model.named_parameters():
        # Quantised, sharded and offloaded weights cannot be read this way.
        is_plain = type(weight.data) is Tensor and weight.itemsize > 1 and not weight.is_meta
        if is_plain and not weight.isfinite().all():
            return f"Its weights are damaged: {name} has such values."
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
        return "It may have overflowed: try --dtype float32, in a new run folder."
    return "Its weights or its configuration are probably damaged."


def _unpack(model: Any) -> None:
    """compressed-tensors unpacks its weights in the first call. A replica would do so each time."""
    if hasattr(model, "ct_decompress_hook"):
        with holding(model):
            _last_logits(model, sample_tokens(model, _ROWS), input_device(model))


def _verify(
    model: nn.Module, inner: Any, thorough: bool, report: Callable[[Check], None] | None
) -> tuple[Engine, bool]:
    """Run the checks. Returns an engine without modules, to memoise, and whether sdpa is safe."""
    require_sound_device(input_device(inner).type)
    tokens = sample_tokens(inner, _check_length(inner, thorough))
    with refusing_crashes("runs on plain text"):
        plain = _last_logits(model, tokens, input_device(inner))
    require_finite(plain, "logits")
    loaded_with = attention_name(inner)
    # A forward that the replica could not rebind would run the original modules, past our hooks.
    for name, part in inner.named_modules():
        is_bound = isinstance(part.forward, MethodType | FunctionType | partial)
        if not is_bound and any(hasattr(each, "layer_idx") for each in part.modules()):
            raise UnsupportedModelError(
                f"The forward of {name or 'the model'} is replaced by an object that hides what it "
                "calls. Wrap it in a function, or use a hook."
            )
    with hooked_attention(inner) as hook, refusing_crashes("can be run one part at a time"):
        engine = Engine(hook, discover(hook))
        if loaded_with == "sdpa" and not hook.fused:
            # Older releases let sdpa drop a soft-cap. The model is what eager computes.
            with attending_with(inner, "eager"):
                plain = _last_logits(model, tokens, hook.device)
        for check in _Checks(engine, tokens, plain).run(thorough):
            if report is not None:
                report(check)
            if not check.passed:
                raise UnsupportedModelError(
                    f"The check '{check.name}' failed (relative error {check.error:.2g}, "
                    f"limit {check.tolerance:.2g}): {check.cause}."
                )
    names = {module: ModuleName(name) for name, module in inner.named_modules()}
    structure = map_modules(engine.structure, names.__getitem__)
    return replace(engine, hook=None, structure=structure), hook.fused  # type: ignore[arg-type]


class _OverlongCache(GrowingCache):
    """Reports a false length, to expose a model that takes its positions from the cache."""

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        length = super().get_seq_length(*args, **kwargs)
        return length + FALSE_LENGTH if length else 0


class _Checks:
    """``plain`` holds the unhooked model's last logits on ``tokens``."""

    def __init__(self, engine: Engine, tokens: list[int], plain: Tensor) -> None:
        self._engine, self._tokens, self._plain = engine, tokens, plain
        self._hook, self._structure = engine.hook, engine.structure

    def run(self, thorough: bool) -> Iterator[Check]:
        logits = _last_logits(self._hook.model, self._tokens, self._hook.device)
        yield self._check(
            "tapped logits equal plain logits",
            relative_error(logits, self._plain),
            "its attention is not standard causal softmax attention, or has an unknown modifier",
        )
        # transformers cannot continue every recurrent state by several tokens at once.
        is_hybrid = len(self._structure.layers) < len(self._structure.blocks)
        self._engine.rereads = is_hybrid and not self._passes(self._cached_error)
        yield self._check(
            "cached equals uncached",
            self._cached_error(),
            "it reads later tokens, or its cache does not hold all that it needs",
        )
        self._choose_shortcuts()
        rows_error, sum_error = self._contribution_errors()
        yield self._check(
            "rows reproduce the attention output", rows_error, "it has an unknown score modifier"
        )
        yield self._check(
            "contributions add up",
            max(sum_error, *(self._nonlinearity(layer) for layer in self._structure.layers)),
            "a head's output does not reach the layer's output linearly",
        )
        layers = self._structure.layers
        yield self._check(
            "ablating one head leaves the others alone",
            max(self._leakage(layer) for layer in (layers if thorough else layers[-1:])),
            "its heads are mixed before the output projection",
        )

    def _check(self, name: str, error: float, cause: str) -> Check:
        return Check(name, error, self._structure.tolerance, cause)

    def _cached_error(self, cache: PrefixCache | None = None) -> float:
        cache = cache or self._engine.prefix_cache()
        # The decoy shares the text's first tokens, so a shared cache has to keep the two apart.
        text, decoy = self._tokens[:-_ROWS], self._tokens[:2] + self._tokens[:-6:-1]
        prefixes = cache.prefill([text, decoy])
        rest = self._tokens[-_ROWS:]
        grown, first = cache.extend(prefixes[::-1], [decoy[:2], rest[:-1]], [1, _ROWS - 1])
        _, last = cache.extend([grown[1]], [rest[-1:]], [1])
        return relative_error(torch.cat([first[1], last[0]]), self._plain)

    def _choose_shortcuts(self) -> None:
        """Turn on each shortcut that gives the plain result here."""
        engine = self._engine
        _, own_cache = self._hook.forward(self._tokens[:2], None, Layout(torch.arange(2)))
        layers = getattr(own_cache, "layers", [None])
        kinds = {type(layer).__name__ for layer in layers}
        if engine.rope_switch or engine.rereads or not kinds <= _BATCHABLE:
            return
        engine.windows = tuple(getattr(layer, "sliding_window", None) for layer in layers)
        if kinds <= _SHAREABLE:
            overlong = _OverlongCache(engine.windows)
            cache = TreePrefixCache(self._hook, self._structure.blocks, overlong)
            engine.shares_cache = self._passes(lambda: self._cached_error(cache))
            engine.reuses_layers = engine.shares_cache and self._passes(self._reuse_error)
        else:
            engine.stacks_states = self._passes(self._stacking_error)
        engine.batches = self._passes(self._batch_error)

    def _stacking_error(self) -> float:
        tree = GrowingCache(self._engine.windows)
        cache = HybridPrefixCache(self._hook, self._structure.blocks, tree)
        text, rest = self._tokens[:-_ROWS], self._tokens[-_ROWS:]
        chunks = [self._tokens[: _ROWS - 1], rest[:-1]]  # A decoy, and the text's own.
        grown, first = cache.extend(cache.prefill([text, text]), chunks, [_ROWS - 1] * 2)
        _, last = cache.extend(grown, [rest[-1:]] * 2, [1, 1])
        return relative_error(torch.cat([first[1], last[1]]), self._plain)

    def _batch_error(self) -> float:
        cache, batch = self._engine.prefix_cache(), BatchCache(self._engine.windows)
        for prefix in cache.prefill([self._tokens[:2], self._tokens[:-2]]):
            batch.put(cache.kv_state(prefix), BatchLimits(prompts=2, reply_bytes=1 << 40))
        logits = [batch.step(self._hook, [token] * 2)[1] for token in self._tokens[-2:]]
        return relative_error(torch.stack(logits), self._plain[-2:])

    def _passes(self, error: Callable[[], float]) -> bool:
        try:
            return error() <= self._structure.tolerance
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as failure:
            if is_out_of_memory(failure):
                raise
            return False

    def _reuse_error(self) -> float:
        cache = TreePrefixCache(self._hook, self._structure.blocks)
        text, last = self._tokens[:-_ROWS], len(self._structure.blocks) - 1
        cache.prefill([text], Reuse(checkpoints=[last]))
        prefixes = cache.prefill([text], Reuse(start=last))
        _, (logits,) = cache.extend(prefixes, [self._tokens[-_ROWS:]], [_ROWS])
        return relative_error(logits, self._plain)

    def _contribution_errors(self) -> tuple[float, float]:
        """The errors of the rebuilt attention output, and of phi summed over heads and keys."""
        structure, cache = self._structure, self._engine.prefix_cache()
        (prefix,) = cache.prefill([self._tokens[:-_ROWS]])
        totals: list[Tensor] = []
        targets = self._tokens[:_ROWS]

        def total(rows: Rows) -> None:
            totals.append(rows.phi().sum((0, 2)).cpu())

        capture = Capture(prefix, self._tokens[-_ROWS:], targets, total)
        with recording(layer.attention for layer in structure.layers) as calls:
            rows_error = self._engine.observe(cache, [capture])
        unembedded = structure.matrix(structure.unembedding, torch.tensor(targets)).cpu()
        errors = []
        for layer, call, found in zip(structure.layers, calls, totals, strict=True):
            assert call.output is not None
            projection = layer.output.module
            bias = bias_vector(projection, structure.input_of(projection)).cpu()
            written = call.output.flatten(0, -2)[-_ROWS:].float().cpu()
            terms = unembedded * (written - bias)
            # Against the size of the terms, since their sum may be near 0 by chance.
            size = (unembedded * written).norm() + terms.norm() + terms.sum(-1).norm()
            errors.append(float((found - terms.sum(-1)).norm() / size.clamp(min=1e-30)))
        return rows_error, max(errors)

    def _nonlinearity(self, layer: Layer) -> float:
        """An output gate is measured as a ratio, which fits anything. Test that it is linear."""
        if "gated output" not in layer.features:
            return 0.0
        generator = torch.Generator().manual_seed(0)
        exponents = torch.randint(-1, 2, (layer.heads, layer.output.width), generator=generator)
        factors = 2.0**exponents
        clean, hook = self._head_outputs(layer), self._hook

        def scaled(*args: Any, **options: Any) -> tuple[Tensor, None]:
            output, _ = hook.attend(*args, **options)
            return output * factors.to(output), None

        with attending_as(hook.model, f"locos{id(scaled)}", scaled, hook.make_mask):
            return relative_error(self._head_outputs(layer), clean * factors.to(clean))

    def _leakage(self, layer: Layer) -> float:
        """How much ablating the layer's last head changes its other heads."""
        clean = self._head_outputs(layer)[:, :, :-1]
        output = Ablation((Head(layer.index, layer.heads - 1),), "output-zero")
        errors = []
        for ablation in [output, replace(output, mode="query-zero")] if layer.query else [output]:
            with self._engine.ablating(ablation, None):
                errors.append(relative_error(self._head_outputs(layer)[:, :, :-1], clean))
        return max(errors)

    def _head_outputs(self, layer: Layer) -> Tensor:
        with recording([layer.output.module]) as calls:
            self._structure.calls[layer.attention].repeat()
        return layer.output.by_head(calls[0].args[0])


def _check_length(model: Any, thorough: bool) -> int:
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", 0)
    length = _SHORT
    if thorough:
        length = 4 * _SHORT + (window if isinstance(window, int) and window < _LONGEST else 0)
    return min(length, context_limit(config) or length)


def _last_logits(model: nn.Module, tokens: list[int], device: torch.device) -> Tensor:
    ids = torch.tensor([tokens], device=device)
    result = model(input_ids=ids, use_cache=False, logits_to_keep=_ROWS, return_dict=True)
    return result.logits[0, -_ROWS:].float()


@contextmanager
def refusing_crashes(ability: str) -> Iterator[None]:
    """Turn a crash inside the model into a refusal that names the missing ``ability``."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LocosError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UnsupportedModelError(f"It is not a model that {ability} ({cause}).") from error


def context_limit(config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "dynamic", "linear") and rope.get("factor"):
        unscaled = rope.get("original_max_position_embeddings") or limit
        limit = max(limit, int(rope["factor"] * unscaled))
    return limit if limit > 0 else None


def _resetting_dynamic_rope(model: nn.Module) -> AbstractContextManager[None]:
    """Dynamic RoPE keeps the frequencies of the longest text so far. Give each text its own."""

    def forget(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def first_only(value: Any) -> Any:
            is_positions = torch.is_tensor(value) and not value.is_floating_point()
            return torch.zeros_like(value[..., :1]) if is_positions else value

        # The module resets its frequencies when it sees a short text.
        module.forward(*map(first_only, args), **{k: first_only(v) for k, v in kwargs.items()})

    dynamic = [m for m in model.modules() if "dynamic" in str(vars(m).get("rope_type"))]
    return hooked(dynamic, forget, before=True)
