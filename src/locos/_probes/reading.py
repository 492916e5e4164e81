"""How a user's file is to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadOptions:
    # Our name for a field, and the file's.
    fields: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    skip_bad_rows: bool = False
