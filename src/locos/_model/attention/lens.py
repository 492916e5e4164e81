"""Reading a tuned lens's translators without running anything in the file."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from locos._errors import InputError


def read_lens(path: Path) -> list[Tensor]:
    """A_l for each layer, from a tuned-lens folder, its params.pt, or the same as safetensors."""
    if path.is_dir():
        path = next(iter(sorted(path.glob("*.safetensors"))), path / "params.pt")
    if not path.is_file():
        raise InputError(f"There is no lens file {path}.")
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the lens {path}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged file can make the reader raise almost anything.
        raise InputError(
            f"{path} is not a plain file of tensors. A lens that holds code is never loaded; "
            "save its state dict as safetensors."
        ) from error
    named = state if isinstance(state, dict) else {}
    named = {str(name).removeprefix("layer_translators."): item for name, item in named.items()}
    translators: list[Tensor] = []
    while isinstance(weight := named.get(f"{len(translators)}.weight"), Tensor):
        translators.append(weight.float())
    if not translators or not all(weight.isfinite().all() for weight in translators):
        raise InputError(f"{path} holds no finite translators named 0.weight, 1.weight and so on.")
    return translators


def require_fit(translators: list[Tensor], layers: int, hidden: int) -> None:
    if len(translators) != layers or any(a.shape != (hidden, hidden) for a in translators):
        raise InputError(
            f"The lens has {len(translators)} translators of shape {tuple(translators[0].shape)}, "
            f"but the model needs {layers} of shape {(hidden, hidden)}."
        )
