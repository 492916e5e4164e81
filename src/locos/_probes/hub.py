"""Published data sets: how one is named, where its files are, and its checked rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from locos._errors import InputError
from locos._probes.tables import read_rows

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass(frozen=True)
class Spec:
    """``family[:option...][=PATH]``."""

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


@dataclass(frozen=True)
class HubDataset:
    repo: str
    # A full commit hash, so that the data cannot change under a result.
    revision: str

    def file(self, filename: str, spec: Spec) -> Path:
        """The user's file, its namesake in the user's folder, or else the Hub's."""
        if spec.path is None:
            return self._download(filename, spec)
        if not spec.path.is_dir():
            return spec.path
        parts = filename.split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        # A BABILong file has the same name under each task, so only the top folder is optional.
        for tail in tails[:2]:
            if (spec.path / tail).is_file():
                return spec.path / tail
        raise InputError(
            f"{spec.path} holds no {' or '.join(tails[:2])}. "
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
            raise InputError(
                f"Cannot download {filename} of the data set {self.repo}: {cause}\n"
                f"Check the connection, or give a local copy as {spec.name}=PATH."
            ) from error


class PublishedRow(BaseModel):
    """The fields that are used of a published row."""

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
