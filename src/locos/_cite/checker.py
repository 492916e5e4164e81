"""The entailment model that judges whether some sentences support a claim."""

from collections.abc import Sequence
from functools import cache, lru_cache
from threading import Lock
from typing import Any, NamedTuple

import regex
import torch
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from torch import Tensor

from locos._errors import InputError
from locos._model.kernels import wide_products
from locos._model.loading import Source

# Attention is quadratic, and entailment models are trained on short texts.
MAX_TOKENS = 512
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 768, 16384
# A text is foreign if another language is this many times likelier than any of the checker's.
_FOREIGN_ODDS = 50
# Names are often of another language than the text around them.
_FULL_NAME = regex.compile(r"(?: \p{Lu}\w+){2,}")
# Labels without telling names, such as LABEL_0, are told apart by what these pairs get.
_ENTAILED = "The shop in Leeds is open on Sundays.", "The shop is open on Sundays."
_CONTRADICTED = "The shop in Leeds is open on Sundays.", "The shop is never open on Sundays."
_LOADING = Lock()


class Judgement(NamedTuple):
    entailment: float
    # None if the checker has no such label.
    contradiction: float | None


def load_checker(name: str, device: torch.device) -> "Checker | None":
    """Loaded once for all calls and threads."""
    if name.lower() == "none":
        return None
    try:
        with _LOADING:
            return _loaded(name, str(device))
    except InputError as error:
        raise InputError(
            f"{error} To cite without checking support, give --checker none (checker=None)."
        ) from error


@lru_cache(maxsize=2)
def _loaded(name: str, device: str) -> "Checker":
    return Checker(Source(name, device=device, dtype="float32"))


class Checker:
    def __init__(self, source: Source) -> None:
        self.model, self.tokenizer = source.classifier(), source.tokenizer()
        self.languages = source.languages() or ["en"]
        config, self._lock = self.model.config, Lock()
        positions = getattr(config, "max_position_embeddings", MAX_TOKENS)
        self.limit = min(MAX_TOKENS, self.tokenizer.model_max_length, positions)
        self._entailed, self._contradicted = self.find_labels()

    def find_labels(self) -> tuple[int, int | None]:
        """The indices of entailment and of contradiction, if there is one."""
        labels = self.model.config.id2label
        entailed, contradicted = (
            next((n for n, name in labels.items() if regex.match(pattern, name.lower())), None)
            for pattern in ("entail|support|consistent", "contradict|refute")
        )
        if entailed is not None:
            return entailed, contradicted
        true, false = (self._probabilities([pair])[0][0] for pair in (_ENTAILED, _CONTRADICTED))
        entailed = int(true.argmax())
        if not true[entailed] > 0.5 > false[entailed]:
            raise InputError(f"{self.model.name_or_path} is not an entailment model.")
        return entailed, int(false.argmax()) if len(labels) > 2 else None

    def judge(self, pairs: Sequence[tuple[str, str]]) -> list[Judgement]:
        """For each (premise, claim). A long premise is read in windows, and the best one counts."""
        rows, owners = self._probabilities(pairs)
        found = [Judgement(-1.0, 0.0)] * len(pairs)
        for row, owner in zip(rows.tolist(), owners, strict=True):
            against = None if self._contradicted is None else row[self._contradicted]
            found[owner] = max(found[owner], Judgement(row[self._entailed], against))
        return found

    def fits(self, claim: str) -> bool:
        """Whether the claim leaves room for a premise."""
        with self._lock:
            return len(self.tokenizer.tokenize(claim, split_special_tokens=True)) <= self.limit // 2

    def knows_language(self, text: str) -> bool:
        ranked = _language_identifier().rank(_FULL_NAME.sub("", text))
        known = max((p for language, p in ranked if language in self.languages), default=0.0)
        return "multilingual" in self.languages or known * _FOREIGN_ODDS >= ranked[0][1]

    def _probabilities(self, pairs: Sequence[tuple[str, str]]) -> tuple[Tensor, list[int]]:
        """[windows, labels], and the pair of each window."""
        device, logits = self.model.device, []
        budget = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        with (
            self._lock,
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),
            wide_products(self.model),
        ):
            encoded = self.tokenizer(
                *map(list, zip(*pairs, strict=True)),
                truncation="only_first",
                max_length=self.limit,
                stride=self.limit // 4,
                return_overflowing_tokens=True,
                split_special_tokens=True,
            )
            owners = encoded.pop("overflow_to_sample_mapping")
            sizes = [len(tokens) for tokens in encoded.input_ids]
            left = order = sorted(range(len(sizes)), key=lambda n: -sizes[n])
            while left:
                count = max(budget // sizes[left[0]], 1) if self.tokenizer.pad_token else 1
                batch = {key: [rows[n] for n in left[:count]] for key, rows in encoded.items()}
                inputs = self.tokenizer.pad(batch, count > 1, return_tensors="pt").to(device)
                logits.append(self.model(**inputs).logits)
                left = left[count:]
        joined = torch.cat(logits).cpu()
        rows = joined.softmax(-1) if joined.shape[1] > 1 else joined.sigmoid()
        return rows, [owners[n] for n in order]


@cache
def _language_identifier() -> Any:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
