"""Any word of the --serve command may be a token or a password, so none is stored or shown."""

import json
import os
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

# A server may cut, wrap or escape a secret. So many characters in a row give a part of one away.
_RUN = 6
_WORD = re.compile(rf"[^\W_]+|[^\w\s]{{{_RUN},}}")
_NO_VALUE = re.compile(r"\{model\}|\{port\}|(?<!\S)--[a-z-]+(?![^\s=])")


def without_server(command: Sequence[str]) -> list[str]:
    """A command's arguments, with SERVER in place of the value of --serve."""
    words = ["--serve=SERVER" if word.startswith("--serve=") else word for word in command]
    return ["SERVER" if at and words[at - 1] == "--serve" else w for at, w in enumerate(words)]


def redactor(command: Sequence[str]) -> Callable[[str], str]:
    """Hides what a server echoes of its command, but for option names, and of its environment."""
    values = _NO_VALUE.sub(" ", " ".join(command[1:]))
    values += f" {unquote(values)} {json.dumps(values)}"
    words = set(_WORD.findall(values))
    inherited = sorted((v for v in os.environ.values() if len(v) >= _RUN), key=len, reverse=True)

    def shown(match: re.Match[str]) -> str:
        word = match[0]
        runs = (word[at : at + _RUN] for at in range(len(word) - _RUN + 1))
        return "***" if word in words or any(run in values for run in runs) else word

    def redact(text: str) -> str:
        for value in inherited:
            text = text.replace(value, "***")
        return _WORD.sub(shown, text)

    return redact
