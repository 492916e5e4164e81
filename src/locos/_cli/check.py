"""locos check"""

import json
from collections import Counter
from typing import TYPE_CHECKING

from locos._cli import options as o
from locos._errors import UnsupportedModelError

if TYPE_CHECKING:
    from locos._model.checks import Check
    from locos._model.engine import Engine


@o.with_flags
def check(model: o.Model, loading: o.NamedModel, as_json: o.Json = False) -> None:
    """Show a model's parts as found, and verify that it is measured correctly."""
    from locos._model.checks import verified
    from locos._model.loading import Source, quieten

    quieten()
    loaded = Source(model, **loading).model()
    checks: list[Check] = []
    found: dict[str, str] = {}
    try:
        with verified(loaded, thorough=True, report=checks.append) as engine:
            found = _findings(engine)
    finally:
        # A refusal goes on to stderr; what was checked until then is still worth seeing.
        if as_json:
            rows = [
                {"name": c.name, "passed": c.passed, "error": c.error, "tolerance": c.tolerance}
                for c in checks
            ]
            print(json.dumps({"passed": bool(found), "found": found, "checks": rows}))
        else:
            _print(found, checks)


def _print(found: dict[str, str], checks: list["Check"]) -> None:
    for name, value in found.items():
        print(f"{name:<20}{value}")
    if found:
        print()
    for each in checks:
        verdict = "ok" if each.passed else "FAILED"
        print(f"{verdict:<8}{each.name:<44}error {each.error:.1e}, limit {each.tolerance:g}")


def _findings(engine: "Engine") -> dict[str, str]:
    from locos._model.gradients import gradient_fault

    model, structure = engine.hook.model, engine.structure
    names = {module: name for name, module in model.named_modules()}
    first = structure.layers[0]
    features = Counter(feature for layer in structure.layers for feature in layer.features)
    found = [f"{name} ({n} layers)" for name, n in features.items()]
    if structure.ending.merges_streams:
        found.append("several residual streams")
    if engine.rereads:
        found.append("no usable cache, so every token rereads its text")
    shortcuts = {"shared cache": engine.shares_cache, "layer reuse": engine.reuses_layers}
    try:
        _ = engine.direct_path
        exact = "available"
    except UnsupportedModelError as error:
        exact = str(error)
    return {
        "architecture": f"{type(model).__name__}, {model.dtype}, on {engine.hook.device}",
        "heads": str(structure.shape),
        "attention": f"{names[first.attention]} ({'fused' if engine.hook.fused else 'eager'})",
        "query": names[first.query.module] if first.query else "not separable: output modes only",
        "output projection": names[first.output.module],
        "final norm": names[structure.ending.norm] if structure.ending.norm else "none",
        "unembedding": names[structure.unembedding],
        "features": ", ".join(found) or "none",
        "shortcuts": ", ".join(name for name, on in shortcuts.items() if on) or "none",
        "locos-exact": exact,
        "gradients": gradient_fault(engine) or "verified",
    }
