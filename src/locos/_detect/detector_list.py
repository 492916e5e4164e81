"""The detectors that one detection uses, built-in and the user's own alike."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor

from locos._detectors import DEFAULT_DETECTORS, DETECTORS, Detector
from locos._detectors.joint import NAME as JOINT
from locos._detectors.joint import Joint
from locos._errors import InputError, warn
from locos._model.edits import hook_point_of
from locos._model.engine import Engine
from locos._model.gradients import gradient_fault, require_gradients
from locos._model.observing import read_lens, require_fit
from locos._names import RESERVED
from locos._options import DetectSettings, as_list
from locos._run.journal import content_key
from locos._run.own_code import code_hash, imported, is_reference
from locos._text.probe import Probe

ALL = "all"


@dataclass(frozen=True)
class DetectorList:
    detectors: Mapping[str, Detector]
    lens_file: Path | None = None
    # For each of the user's own detectors, the label of its stored scores. This includes those of
    # earlier commands on the run, which are not in ``detectors`` unless they are named again.
    own: Mapping[str, str] = field(default_factory=dict)
    # With `--detectors all`, one that does not apply to the probes is no error.
    is_all: bool = False
    # The preset added locos-joint, so it is dropped if the model does not support it.
    offers_joint: bool = False

    @classmethod
    def of(cls, asked: Any = None, lens: Any = None) -> "DetectorList":
        """``asked`` holds names, ``package.module:name``, functions or ``Detector`` objects."""
        if asked is None or callable(asked) or isinstance(asked, Detector):
            asked = DEFAULT_DETECTORS if asked is None else [asked]
        listed = list(as_list(asked) if isinstance(asked, str) else asked)
        if is_all := ALL in listed:
            usable = (d for d in DETECTORS.values() if lens or d.readout != "lens")
            listed = [d.name for d in usable if d.is_one_pass and d.ranks] + listed
        if not listed:
            raise InputError("--detectors is empty. Name at least one.")
        detectors: dict[str, Detector] = {}
        own = {}
        for item in (item for item in listed if item != ALL):
            detector, code = _resolved(item)
            name = detector.name
            if detectors.setdefault(name, detector) != detector:
                raise InputError(f"Two detectors are called {name}. Rename one.")
            if DETECTORS.get(name) is not detector:
                if name.lower() in (*DETECTORS, *RESERVED, ALL):
                    raise InputError(f"The name {name} is taken. Give your detector another.")
                if detector.causal:
                    raise InputError(f'{name}: only built-in detectors can have rows="corrupted".')
                own[name] = f"{name}-{code}"
        if any(each.readout == "lens" for each in detectors.values()) != (lens is not None):
            raise InputError("The detector locos-lens and --lens PATH go together.")
        return cls(detectors, lens and Path(lens), own, is_all)

    def offering_joint(self) -> "DetectorList":
        detectors = {**self.detectors, JOINT: DETECTORS[JOINT]}
        return replace(self, detectors=detectors, offers_joint=True)

    def spared(self, engine: Engine, stored: Sequence[str]) -> str | None:
        """The detector to leave out for this model, if any, unless the run has its scores."""
        if not self.offers_joint or JOINT in stored or not (why := _bar_to_joint(engine)):
            return None
        warn(f"{JOINT} is left out, because {why}.")
        return JOINT

    def with_stored(self, settings: DetectSettings, own: Mapping[str, str]) -> "DetectorList":
        """With a run's earlier detectors, in the run's order."""
        known = {**DETECTORS, **self.detectors}
        detectors = {name: known[name] for name in settings.detectors if name in known}
        return replace(self, detectors=detectors, lens_file=settings.lens, own={**own, **self.own})

    @property
    def joint(self) -> list[Joint]:
        return [each for each in self.detectors.values() if isinstance(each, Joint)]

    @property
    def by_trial(self) -> list[Detector]:
        """Those that score each trial by itself."""
        return [each for each in self.detectors.values() if not isinstance(each, Joint)]

    @cached_property
    def lens(self) -> list[Tensor] | None:
        return read_lens(self.lens_file) if self.lens_file else None

    @cached_property
    def lens_hash(self) -> str | None:
        digests = [hashlib.sha256(a.numpy().tobytes()).hexdigest() for a in self.lens or ()]
        return content_key(digests) if digests else None

    @cached_property
    def labels(self) -> dict[str, str]:
        """By name, what the journal stores a detector's scores under."""
        labels = {name: name for name in self.detectors} | dict(self.own)
        with_lens = (name for name, each in self.detectors.items() if each.readout == "lens")
        return labels | {name: f"{labels[name]}-{self.lens_hash}" for name in with_lens}

    def require_suited(self, settings: DetectSettings, rows: Sequence[Probe]) -> None:
        at_once = self._named(d.causal or isinstance(d, Joint) for d in self.detectors.values())
        if settings.thinking and at_once:
            raise InputError(f"{at_once} must read the first token, which rules out --thinking.")
        asking = self._named(each.rows == "question" for each in self.detectors.values())
        if asking and rows and not self.is_all and all(row.question is None for row in rows):
            raise InputError(
                f"The detector {asking} reads the question's rows, and these probes mark no "
                "question. Give them a `context` and a `question` in place of a `prompt`, or "
                f"leave {asking} out."
            )

    def require_fit(self, engine: Engine) -> None:
        """Refuse a readout that cannot work on this model."""
        structure = engine.structure
        if any(each.readout == "exact" for each in self.detectors.values()):
            _ = engine.direct_path
        if any(each.readout == "total" or each.name == "atp" for each in self.detectors.values()):
            require_gradients(engine)
        for joint, layer in product(self.joint, structure.layers):
            hook_point_of(layer, joint.ablation)
        if self.lens is not None:
            hidden = structure.input_of(structure.unembedding).shape[-1]
            require_fit(self.lens, len(structure.blocks), hidden)

    def _named(self, chosen: Iterable[bool]) -> str:
        return " and ".join(name for name, one in zip(self.detectors, chosen, strict=True) if one)


def _bar_to_joint(engine: Engine) -> str:
    model = engine.hook.model
    if any(weight.is_meta for weight in model.parameters()):
        return "its gradients would hold all offloaded weights on the device"
    if any(layer.query is None for layer in engine.structure.layers):
        return "one head's query cannot be singled out in this model"
    return gradient_fault(engine)


def _resolved(item: Any) -> tuple[Detector, str]:
    """The detector, and a hash of its code where a run might outlast that code."""
    if not isinstance(item, str):
        return item if isinstance(item, Detector) else Detector(item), ""
    if item in DETECTORS:
        return DETECTORS[item], ""
    if not is_reference(item):
        raise InputError(
            f"--detectors: there is no {item!r}. Choose among {', '.join(DETECTORS)}; or {ALL}; or "
            "package.module:name for your own."
        )
    found = imported(item)
    detector = found if isinstance(found, Detector) else Detector(found, item.split(":")[1])
    return detector, code_hash(item, detector.score)
