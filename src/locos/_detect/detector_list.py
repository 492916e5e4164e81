"""The detectors that one detection uses, built-in and the user's own alike."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import Tensor

from locos._detectors import DEFAULT_DETECTORS, DETECTORS, Detector
from locos._detectors.detector import Fitted
from locos._detectors.fitted import JOINT, Joint
from locos._errors import InputError, warn
from locos._model.edits import hook_point_of
from locos._model.engine import Engine
from locos._model.gradients import gradient_fault, require_gradients
from locos._model.observing import read_lens, require_fit
from locos._names import CIRCUIT, RESERVED
from locos._options import DetectSettings, as_list
from locos._run.journal import content_key
from locos._run.own_code import code_hash, imported, is_reference
from locos._text.probe import Probe

ALL = "all"


@dataclass(frozen=True)
class DetectorList:
    detectors: Mapping[str, Detector]
    lens_file: Path | None = None
    # The user's own detectors: by name, the label of their scores in the journal. This includes
    # those of earlier commands, which are in ``detectors`` only if they are named again.
    own: Mapping[str, str] = field(default_factory=dict)
    # With `--detectors all`, a detector that does not suit the probes is not an error.
    is_all: bool = False
    # Those that the preset added, which are dropped if the model does not support them.
    optional: tuple[str, ...] = ()
    # In a comparison, the other model's correct replies by trial id. A trial that fails the gate is
    # scored along that reply, so that both models have scores on the same trials.
    references: Mapping[str, str] | None = None

    @classmethod
    def of(cls, asked: Any = None, lens: Any = None) -> "DetectorList":
        """``asked`` holds names, ``package.module:name``, functions or ``Detector`` objects."""
        if asked is None or callable(asked) or isinstance(asked, Detector):
            asked = DEFAULT_DETECTORS if asked is None else [asked]
        listed = list(as_list(asked) if isinstance(asked, str) else asked)
        if is_all := ALL in listed:
            one_pass = (d for d in DETECTORS.values() if not d.causal and d.readout != "total")
            names = [d.name for d in one_pass if d.ranks and (lens or d.readout != "lens")]
            listed = names + listed
        if not listed:
            raise InputError("--detectors is empty. Name at least one.")
        detectors: dict[str, Detector] = {}
        own = {}
        for item in (item for item in listed if item != ALL):
            detector, code_version = _resolve(item)
            name = detector.name
            if detectors.setdefault(name, detector) != detector:
                raise InputError(f"Two detectors are called {name}. Rename one.")
            if DETECTORS.get(name) is not detector:
                if name.lower() in (*DETECTORS, *RESERVED, ALL):
                    raise InputError(f"The name {name} is taken. Give your detector another.")
                if detector.causal:
                    raise InputError(f'{name}: only built-in detectors can have rows="corrupted".')
                own[name] = f"{name}-{code_version}"
        if any(each.readout == "lens" for each in detectors.values()) != (lens is not None):
            raise InputError("The detector locos-lens and --lens PATH go together.")
        return cls(detectors, lens and Path(lens), own, is_all)

    def with_fitted(self) -> "DetectorList":
        added = {name: DETECTORS[name] for name in (JOINT, CIRCUIT)}
        return replace(self, detectors={**self.detectors, **added}, optional=tuple(added))

    def to_drop(self, engine: Engine, stored: Sequence[str]) -> list[str]:
        """The optional detectors that this model cannot run. ``stored`` names the run's."""
        new = [name for name in self.optional if name not in stored]
        reasons = {name: why for name in new if (why := _why_not(engine, name))}
        for name, why in reasons.items():
            warn(f"{name} is left out, because {why}.")
        return [*reasons]

    def for_run(self, settings: DetectSettings, own: Mapping[str, str]) -> "DetectorList":
        """The detectors that a run's settings name, in that order, if their code is at hand."""
        known = {**DETECTORS, **self.detectors}
        detectors = {name: known[name] for name in settings.detectors if name in known}
        return replace(self, detectors=detectors, lens_file=settings.lens, own={**own, **self.own})

    @property
    def joint(self) -> list[Joint]:
        return [each for each in self.detectors.values() if isinstance(each, Joint)]

    @cached_property
    def lens(self) -> list[Tensor] | None:
        return read_lens(self.lens_file) if self.lens_file else None

    @cached_property
    def lens_hash(self) -> str | None:
        digests = [hashlib.sha256(a[:, :-1].numpy().tobytes()).hexdigest() for a in self.lens or ()]
        return content_key(digests) if digests else None

    @cached_property
    def labels(self) -> dict[str, str]:
        """By name, the label of a detector's scores in the journal."""
        labels = {name: name for name in self.detectors} | dict(self.own)
        with_lens = (name for name, each in self.detectors.items() if each.readout == "lens")
        # The biases are not in ``lens_hash``, so that runs from before they were read can resume.
        biases = [each[:, -1].tolist() for each in self.lens or () if each[:, -1].any()]
        version = content_key(self.lens_hash, biases) if biases else self.lens_hash
        return labels | {name: f"{labels[name]}-{version}" for name in with_lens}

    def require_suitable_probes(self, settings: DetectSettings, rows: Sequence[Probe]) -> None:
        detectors = self.detectors.values()
        names = " and ".join(d.name for d in detectors if d.causal or isinstance(d, Fitted))
        if names and settings.thinking:
            raise InputError(f"{names} must read the first token, which rules out --thinking.")
        names = " and ".join(d.name for d in detectors if d.rows == "question")
        if names and rows and not self.is_all and all(row.question is None for row in rows):
            raise InputError(
                f"The detector {names} reads the question's rows, and these probes mark no "
                "question. Give them a `context` and a `question` in place of a `prompt`, or "
                f"leave {names} out."
            )

    def require_suitable_model(self, engine: Engine) -> None:
        structure = engine.structure
        if any(each.readout == "exact" for each in self.detectors.values()):
            _ = engine.direct_path  # Raises if the norms cannot be folded in.
        if any(each.readout == "total" or each.name == "atp" for each in self.detectors.values()):
            require_gradients(engine)
        for joint, layer in product(self.joint, structure.layers):
            hook_point_of(layer, joint.ablation)  # Raises if the layer lacks that hook point.
        if self.lens is not None:
            hidden = structure.input_of(structure.unembedding).shape[-1]
            require_fit(self.lens, len(structure.blocks), hidden)


def _why_not(engine: Engine, name: str) -> str:
    if any(weight.is_meta for weight in engine.hook.model.parameters()):
        return "its gradients would hold all offloaded weights on the device"
    if name == JOINT and any(layer.query is None for layer in engine.structure.layers):
        return "one head's query cannot be singled out in this model"
    return gradient_fault(engine)


def _resolve(item: Any) -> tuple[Detector, str]:
    """The detector and, for ``package.module:name``, a hash of its code, so that edits rescore."""
    if not isinstance(item, str):
        # A function may read anything in the user's session, so its scores are never reused.
        return item if isinstance(item, Detector) else Detector(item), uuid4().hex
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
