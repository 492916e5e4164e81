"""Published data sets: how one is named, where its files are, and how its rows are laid out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from locos._data.fields import NAMES, renamed_fields, written_list
from locos._data.formats import Row, plain, read_rows
from locos._errors import InputError
from locos._text.probe import Span

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass(frozen=True)
class Spec:
    """A data set as the user names it: ``family[:option...][=PATH]``."""

    # All but the path.
    name: str
    family: str
    options: tuple[str, ...]
    path: Path | None

    @staticmethod
    def family_of(spec: str) -> str:
        return spec.partition("=")[0].partition(":")[0]

    @classmethod
    def parse(cls, spec: str) -> "Spec":
        name, equals, path = spec.partition("=")
        if equals and not path:
            raise InputError(f"{spec} lacks a path. Write {name}=PATH, or just {name}.")
        family, *options = name.split(":")
        return cls(name, family, tuple(options), Path(path).expanduser() if path else None)

    def require_one_of(self, *names: str) -> None:
        if self.name not in names:
            raise InputError(f"There is no {self.name}. Use {' or '.join(names)}.")


def local_copy(spec: str, folder: Path) -> str:
    """``popqa=FOLDER/popqa`` for ``popqa``, if that exists and the user gave no other path."""
    copy = folder / Spec.family_of(spec)
    is_published = Spec.family_of(spec) in ("nolima", "niah", "popqa", "musique", "babilong")
    return f"{spec}={copy}" if is_published and "=" not in spec and copy.exists() else spec


def local_copies(specs: Iterable[str], folder: Path) -> dict[str, str]:
    """The ``local_copy`` of each spec. Refuses a folder that has none of them."""
    if not folder.is_dir():
        raise InputError(f"--data {folder} is not a folder.")
    copies = {spec: local_copy(spec, folder) for spec in specs}
    if all(spec == copy for spec, copy in copies.items()):
        raise InputError(f"--data {folder} has no subfolder for a data set that this study uses.")
    return copies


class DownloadError(InputError):
    pass


def require_downloads(specs: Iterable[str], download: Callable[[str], None]) -> None:
    """Name every data set that cannot be had, and not just the first."""
    missing = {}
    for spec in (spec for spec in specs if "=" not in spec):
        try:
            download(spec)
        except DownloadError as error:
            missing[Spec.family_of(spec)] = str(error).partition("\n")[0]
    if missing:
        folders = ", ".join(f"DIR/{name}" for name in missing)
        remedy = (
            f"Nothing was started. Check the connection, or give local copies with --data DIR, "
            f"which holds {folders}. In --probes and --tasks, a copy is {min(missing)}=PATH."
        )
        raise InputError("\n".join([*missing.values(), remedy]))


@dataclass(frozen=True)
class HubDataset:
    repo: str
    # A full commit hash, so that the data cannot change under a result.
    revision: str

    def file(self, filename: str, spec: Spec) -> Path:
        """The user's file, the file of this name in the user's folder, or else a download."""
        if spec.path is None:
            return self._download(filename, spec)
        if not spec.path.is_dir():
            return spec.path
        # A BABILong file has the same name under each task, so only the top folder is optional.
        names = dict.fromkeys([filename, filename.split("/", 1)[-1]])
        for name in names:
            if (spec.path / name).is_file():
                return spec.path / name
        # A data set of one file may have any name.
        if "/" not in filename and len(held := list(spec.path.glob("[!.]*.*"))) == 1:
            return held[0]
        raise InputError(
            f"{spec.path} holds no {' or '.join(names)}. "
            f"Give the file itself, or a copy of {self.repo}, as {spec.name}=PATH."
        )

    def _download(self, filename: str, spec: Spec) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(
                hf_hub_download(self.repo, filename, repo_type="dataset", revision=self.revision)
            )
        except Exception as error:  # The Hub's errors and its HTTP client's share no base.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise DownloadError(
                f"Cannot download {filename} of the data set {self.repo}: {cause}\n"
                f"Check the connection, or give a local copy as {spec.name}=PATH."
            ) from error


class PublishedRow(BaseModel):
    """The base of each data set's row, which declares only the fields that we use."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


R = TypeVar("R", bound=PublishedRow)


def read_records(path: Path, shape: type[R], title: str) -> Sequence[R]:
    remedy = f"Give a file in {title}'s published format."
    records = []
    for row in read_rows(path, list(shape.model_fields)):
        if row.problem:
            raise InputError(f"{path}, {row.place}: {row.problem} {remedy}")
        try:
            records.append(shape.model_validate(row.named))
        except ValidationError as error:
            first = error.errors()[0]
            causes = [".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")]
            cause = ": ".join(filter(None, causes))
            raise InputError(f"{path}, {row.place}: {cause}. {remedy}") from None
    if not records:
        raise InputError(f"{path} holds no rows. {remedy}")
    return records


# --- Rows of HotpotQA, MuSiQue, SQuAD and RULER, converted to a probe file's fields ---

_Fields = dict[str, Any]
# A title, and the parts of its passage, each with whether it is evidence.
_Titled = tuple[str, Iterable[tuple[str, bool]]]


def fields_of(row: Row) -> _Fields:
    """With a published data set's list columns parsed, which a spreadsheet holds as text."""
    if row.problem:
        raise InputError(row.problem)
    named = row.named
    hotpot = ("context", "supporting_facts") if "supporting_facts" in named else ()
    lists = [name for name in (*hotpot, "paragraphs", "all_classes") if name in named]
    return named | {name: written_list(named[name], name) for name in lists if row.has_cells}


def usual_fields(row: _Fields, renamed: Mapping[str, str], notes: Counter[str]) -> _Fields | None:
    """The row under our field names; None if it is unanswerable. ``notes`` counts warnings."""
    answers = row.get("answers")
    if (
        (isinstance(answers, Mapping) and "text" in answers and plain(answers["text"]) is None)
        or str(row.get("is_impossible")).lower() == "true"
        or str(row.get("answerable")).lower() == "false"
    ):
        notes["unanswerable questions left out"] += 1
        return None
    return renamed_fields(row | _published(row, notes), row, renamed)


def passages(titled: Iterable[_Titled]) -> tuple[str, list[Span]]:
    """One text of titled passages, and the spans of those of their parts that are evidence."""
    text, evidence = "", []
    for title, parts in titled:
        text += f"{title}\n"
        for written, is_evidence in parts:
            if part := written.strip():
                if is_evidence:
                    evidence.append((len(text), len(text) + len(part)))
                text += f"{part} "
        text = text.removesuffix(" ") + "\n\n"
    return text.rstrip(), evidence


def published_passages(row: _Fields) -> list[str]:
    """The paragraphs of a published data set's row, each under its title. Other rows have none."""
    with _well_formed():
        return [passages([each])[0] for each in _paragraphs(row) or ()]


def has_ruler_outputs(row: Mapping[str, Any]) -> bool:
    return "outputs" in row and not row.keys() & NAMES["answer"]


def _published(row: _Fields, notes: Counter[str]) -> _Fields:
    with _well_formed():
        if (titled := _paragraphs(row)) is None:
            return {"answers": row["outputs"]} if has_ruler_outputs(row) else {}
        text, evidence = passages(titled)
    if not _is_hotpot(row):
        return {"context": text, "evidence": evidence}
    notes["supporting facts ignored, as they name no sentence"] += len(_facts(row)) - len(evidence)
    # Without this distractor, the reply "yes and no" would always be right.
    opposite = {"yes": "no", "no": "yes"}.get(str(row.get("answer")).lower())
    return {"context": text, "evidence": evidence, "distractors": opposite}


def _paragraphs(row: _Fields) -> list[_Titled] | None:
    if _is_hotpot(row):
        facts = _facts(row)
        return [
            (title, [(sentence, (title, n) in facts) for n, sentence in enumerate(sentences)])
            for title, sentences in _records(row["context"], "title", "sentences")
        ]
    if isinstance(plain(row.get("paragraphs")), list | dict) and not row.keys() & NAMES["context"]:
        found = _records(row["paragraphs"], "title", "paragraph_text", "is_supporting")  # MuSiQue
        return [(title, [(part, supports)]) for title, part, supports in found]
    return None


def _is_hotpot(row: _Fields) -> bool:
    return "supporting_facts" in row and not isinstance(row.get("context", ""), str)


def _facts(row: _Fields) -> set[tuple[Any, ...]]:
    return set(_records(row["supporting_facts"], "title", "sent_id"))


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError("the paragraphs are malformed. Give `context` as one string.") from None


def _records(table: Any, *names: str) -> list[tuple[Any, ...]]:
    """Tuples of these fields, from a list of lists, a list of objects or an object of lists."""
    if isinstance(table, Mapping):
        return list(zip(*(table[name] for name in names), strict=True))
    return [tuple(map(r.get, names) if isinstance(r, Mapping) else r) for r in table]
