"""Loading a model as transformers would, and what a run records to tell it from others."""

import gc
import hashlib
import inspect
import json
import linecache
import logging
import os
import re
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from huggingface_hub import errors as hub_errors
from huggingface_hub import metadata_load
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    masking_utils,
)
from transformers.utils import cached_file, find_adapter_config_file

from locos._errors import InputError, UnsupportedModelError

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
_HASH_BLOCK = 1 << 22
# On MPS, earlier releases compute attention wrongly for keys that are views, as ours are.
_TORCH_FOR_MPS = "2.12"

# What config_hash covers. Stored runs hold it, so this must not change.
_BEHAVIOUR = ("rope_parameters", "sliding_window", "layer_types", "hidden_act", "eos_token_id")
# Config settings that cannot change a result: for training, speed or the form of the output.
_INERT = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop|jitter_noise|loss_coef|initializer_range|dtype)|output_.*"
    r"|(pad|bos)_token_id|use_cache|cache_implementation|pretraining_tp|return_dict|architectures"
    r"|transformers_version|id2label|label2id|problem_type|chunk_size_feed_forward"
)
# Finds the settings that a source file reads: config.name, or getattr(config, "name").
_READ_BY_NAME = re.compile(r"""attr\([\w.]*config, ["'](\w+)|config\.(\w+)""")


@dataclass(frozen=True)
class Source:
    """A Hub id or a local folder, and how to load it."""

    name: str
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False

    def tokenizer(self) -> Any:
        """Its tokenizer; for an adapter saved without one, its base model's."""
        try:
            return self._own_tokenizer()
        except InputError:
            adapter = self._adapter_config()
            settings = json.loads(Path(adapter).read_text(encoding="utf-8")) if adapter else {}
            if not (base := settings.get("base_model_name_or_path")):
                raise
        return replace(self, name=base, revision=settings.get("revision"))._own_tokenizer()

    def config(self) -> Any:
        """The config; for an adapter, None, since its base model has it."""
        if self._adapter_config():
            return None
        config = self._load(AutoConfig)
        if config.is_encoder_decoder:
            raise UnsupportedModelError(
                f"{self.name} is an encoder-decoder model; locos measures decoders only."
            )
        return config

    def model(self) -> Any:
        return self._weights(auto_class(self.config()), "causal language model")

    def classifier(self) -> Any:
        return self._weights(AutoModelForSequenceClassification, "sequence classifier")

    def languages(self) -> list[str]:
        """Those that its model card lists, if it has one."""
        try:
            listed = (metadata_load(cached_file(self.name, "README.md") or "") or {})["language"]
        except (OSError, ValueError, KeyError):
            return []
        return listed if isinstance(listed, list) else [listed]

    def _weights(self, loader: Any, kind: str) -> Any:
        device, dtype = self.placement()
        model, found = self._load(
            loader,
            dtype=dtype,
            device_map=device,
            # Anything else is a pickle.
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := sorted(found["missing_keys"]):
            raise InputError(
                f"{self.name} lacks {len(missing)} weights of a {kind}, such as "
                f"{missing[0]}, which would be left random."
            )
        return model

    @property
    def is_on_gpu(self) -> bool:
        device = _best_device() if self.device in (None, "auto") else self.device
        return str(device).startswith(("cuda", "auto"))

    def placement(self) -> tuple[str, torch.dtype | str]:
        """The ``device_map`` and the dtype to load with."""
        device = self.device or _best_device()
        require_sound_device(_best_device() if device == "auto" else device)
        if device != "auto":
            try:
                torch.empty(0, device=device)
            except (RuntimeError, AssertionError, ImportError) as error:
                cause = str(error).partition("\n")[0]
                raise InputError(f"--device {device} is not available here: {cause}") from error
        if self.dtype is None:
            return device, _suitable_dtype(_best_device() if device == "auto" else device)
        if self.dtype != "auto" and self.dtype not in _DTYPES:
            raise InputError(f"--dtype {self.dtype}: choose float32, bfloat16, float16 or auto.")
        return device, _DTYPES.get(self.dtype, "auto")

    def _own_tokenizer(self) -> Any:
        tokenizer = self._load(AutoTokenizer)
        # Without its files, transformers builds a tokenizer that knows no words.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise InputError(f"{self.name} has no tokenizer. Save one there with save_pretrained.")
        return tokenizer

    def _adapter_config(self) -> str | None:
        try:
            return find_adapter_config_file(self.name, revision=self.revision)
        except (OSError, ValueError):
            return None  # Loading the config will meet the same error and explain it.

    def _load(self, loader: Any, **options: Any) -> Any:
        path = Path(self.name)
        if not path.is_dir() and (path.is_absolute() or self.name.startswith(".") or path.exists()):
            raise InputError(f"There is no model folder {self.name}. Give a folder or a Hub id.")
        try:
            return loader.from_pretrained(
                self.name,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                **options,
            )
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise InputError(f"Cannot load {self.name}: {_explain(error)}") from error


def auto_class(config: Any) -> Any:
    """Some language models are published only inside a vision wrapper (Mistral 3, Qwen3-VL)."""
    kind = type(config)
    wrapped = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wrapped and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def require_sound_device(device: str) -> None:
    if device.startswith("mps") and torch.__version__ < _TORCH_FOR_MPS:
        raise InputError(
            f"torch {torch.__version__} computes attention wrongly on MPS. Install torch "
            f"{_TORCH_FOR_MPS} or later, or use --device cpu."
        )


def quieten() -> None:
    """For the command only: keep transformers' notices and bars out of its output."""
    transformers.logging.set_verbosity_error()
    # Its 8-bit layers log a notice on every call.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()


def eos_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    owners = getattr(model, "generation_config", None), model.config.get_text_config(), tokenizer
    found = [getattr(owner, "eos_token_id", None) for owner in owners]
    lists = (ids if isinstance(ids, list | tuple) else [ids] for ids in found if ids is not None)
    return frozenset(token for ids in lists for token in ids)


def weights_hash(model: nn.Module) -> str:
    """A fingerprint that reads every weight and is the same on every device."""
    digest = hashlib.sha256()
    for module in model.modules():
        if _own_weights(module):
            with align_module_device(module):
                for weight in _own_weights(module):
                    digest.update(repr((weight.shape, _checksums(weight.data))).encode())
    return digest.hexdigest()[:16]


def free_weights(*models: nn.Module) -> None:
    """Give their memory back to the device, whoever may still refer to the model."""
    for tensor in (each for model in models for each in (*model.parameters(), *model.buffers())):
        tensor.data = tensor.new_empty(0)
    gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def library_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "transformers": transformers.__version__}


def _own_weights(module: nn.Module) -> list[Tensor]:
    # Quantised layers keep their weights in buffers.
    buffers = module.named_buffers(recurse=False)
    saved = (buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set)
    return [*module.parameters(recurse=False), *saved]


def _checksums(tensor: Tensor) -> list[int]:
    if type(tensor) is not Tensor:  # A quantised tensor does not show its bits.
        tensor = tensor.dequantize()
    # Sums of integers do not depend on the order of adding.
    bits = tensor.flatten().view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    sums = torch.stack([block.sum(dtype=torch.int32) for block in bits.split(_HASH_BLOCK)])
    return sums.tolist() + bits[:: len(bits) // 61 + 1].tolist()


def _best_device() -> str:
    if torch.cuda.is_available():
        return "auto" if torch.cuda.device_count() > 1 else "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _suitable_dtype(device: str) -> torch.dtype:
    # Most CPUs are several times slower in 16 bits, and some models overflow in fp16.
    if device.startswith(("cuda", "auto")):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if device.startswith("mps") and torch.backends.mps.is_macos_or_newer(14, 0):
        return torch.bfloat16
    return torch.float32


def _explain(error: BaseException) -> str:
    """A loading error's cause and remedy, in one line."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    text = str(error)
    remedies: list[tuple[Any, str]] = [
        (hub_errors.GatedRepoError, "it is gated. Accept its terms, then run `hf auth login`."),
        (hub_errors.RevisionNotFoundError, "it has no such revision. Check --revision."),
        (
            (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError),
            "it is neither a folder nor a model on the Hub. Check the spelling; for a private "
            "model, run `hf auth login`.",
        ),
        (
            (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled),
            "it is not in the local cache, and the Hub is offline or refused it. Check the name "
            "and the connection, unset HF_HUB_OFFLINE, or give a local folder.",
        ),
    ]
    for kind, remedy in remedies:
        if any(isinstance(cause, kind) for cause in causes):
            return remedy
    if "trust_remote_code" in text:
        return "it needs code of its own to run. If you trust that code, add --trust-remote-code."
    if "no file named model.safetensors" in text or "a file named model.safetensors" in text:
        return "it has no safetensors weights, and locos reads no pickle. Save it as safetensors."
    if "instantiate the backend tokenizer" in text:
        return "it has no tokenizer.json. Save a tokenizer there with save_pretrained."
    return text.strip().partition("\n")[0][:300]


def describe(model: Any, source: Source) -> dict[str, Any]:
    """What run.json records about the model."""
    config = model.config.get_text_config(decoder=True)
    settings = [getattr(config, name, None) for name in _BEHAVIOUR]
    settings.append(getattr(getattr(model, "generation_config", None), "eos_token_id", None))
    settings += [module.scaling for module in model.modules() if hasattr(module, "lora_alpha")]
    behaviour = json.dumps(settings, sort_keys=True)
    return {
        "revision": _commit(source),
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(input_device(model)),
        "weights_hash": weights_hash(model),
        "config_hash": hashlib.sha256(behaviour.encode()).hexdigest()[:16],
        "config": _settings(model),
    }


def _settings(model: Any) -> dict[str, Any]:
    """Each setting that the config's class declares or the model's code reads; None if unset."""
    text = model.config.get_text_config(decoder=True)
    values = {name: v for name, v in model.config.to_dict().items() if not isinstance(v, dict)}
    values |= text.to_dict()
    names = {"model_type", "per_layer_config", *(field.name for field in fields(text))}
    for file in {inspect.getmodule(type(part)) for part in model.modules()} | {masking_utils}:
        names |= _settings_read_by(file)
    kept = {name: values.get(name) for name in sorted(names) if not _INERT.fullmatch(name)}
    # Through JSON, so that they compare equal to those read back from run.json.
    return json.loads(json.dumps(kept, default=str), parse_constant=str)


@cache
def _settings_read_by(file: Any) -> frozenset[str]:
    lines = linecache.getlines(getattr(file, "__file__", ""))
    return frozenset(a or b for a, b in _READ_BY_NAME.findall("".join(lines)))


def _commit(source: Source) -> str | None:
    """The Hub commit that was loaded: its files lie in a cache folder of that name."""
    if Path(source.name).is_dir():
        return None
    for name in ("adapter_config.json", "config.json"):
        try:
            file = cached_file(source.name, name, revision=source.revision, local_files_only=True)
        except OSError:
            continue
        if file:
            return Path(file).parent.name
    return source.revision


def input_device(model: Any) -> torch.device:
    device = next(model.get_input_embeddings().parameters(), torch.empty(0)).device
    # Offloaded weights lie on "meta"; accelerate moves the inputs to where they will run.
    return torch.device("cpu") if device.type == "meta" else device
