"""Passages and chat messages, from what users have: strings, dicts, and frameworks' objects.

LangChain, LlamaIndex and Haystack are known only by the names of their fields.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from locos._data.fields import cell_text, quote
from locos._data.formats import CLASH, field_name, plain
from locos._errors import InputError

TEXTS = ("text", "page_content", "content", "contents", "context", "paragraph_text")
_IDS = ("id", "doc_id", "docid", "source", "url", "file_name", "file_path")
_DOCUMENT = (*TEXTS, *_IDS, "id_", "title", "metadata", "meta")
# LlamaIndex and Haystack keep every part of a message, and not just its text, in the first two.
_MESSAGE = ("blocks", "_content", "content", "role", "type", "name", "tool_calls", "tool_call_id")
_ROLES = {"human": "user", "ai": "assistant", "gpt": "assistant", "bot": "assistant"}
_ROLE_NAMES = ("system", "developer", "user", "assistant", "tool", *_ROLES)


class Passage(NamedTuple):
    text: str
    id: str | None = None
    title: str | None = None


class Message(NamedTuple):
    role: str
    content: str
    # Its other keys, such as ``tool_calls``, as JSON so that a query can be hashed.
    others: str = "{}"

    def for_template(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **json.loads(self.others)}


def as_text(field: str, value: Any) -> str:
    """A string as it is, or a number or a date as it prints."""
    if value is CLASH:
        raise InputError(f"`{field}` is given twice, with different values. Keep one.")
    if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
        return str(value)
    try:
        return "" if plain(value) is None else cell_text(plain(value))
    except ValueError as error:
        raise InputError(f"`{field}` {error}") from None


def as_content(field: str, value: Any) -> str:
    """A text, a message, or a message's blocks, which must all be text."""
    named = _named(value, _MESSAGE)
    value = plain(next((named[key] for key in ("blocks", "content") if key in named), value))
    if not isinstance(value, list | tuple):
        return as_text(field, value)
    if len(value) > 1 and not any(_named(block, ("text",)) for block in value):
        raise InputError(f"`{field}` is a list of {len(value)} texts. Join them, or keep one.")
    joined = ""
    for block in value:
        text = as_text(field, _named(block, ("text",)).get("text", block))
        # A block may end in mid-sentence, so only whole sentences are kept apart.
        joined += f"\n{text}" if joined.endswith((*".!?:",)) and text[:1].strip() else text
    return joined


def as_passages(given: Any) -> tuple[Passage, ...]:
    """A single text or document is one passage. Blank ones are kept, so that numbers hold."""
    if given is None:
        raise InputError("there are no `passages`. If none was retrieved, give an empty list.")
    return tuple(map(_passage, _listed("passages", given)))


def _passage(given: Any) -> Passage:
    match given:
        case [document, Real()] if not isinstance(document, Real):  # With its score.
            given = document
    if not (named := _named(getattr(given, "node", given), _DOCUMENT)):
        return Passage(as_text("passages", given))
    texts = {as_text("passages", named[key]) for key in TEXTS if named.get(key) is not None}
    if len(texts - {""}) > 1 or not texts:
        raise InputError(
            f"a passage has {'several texts' if texts else 'no text'}: its fields are "
            f"{quote([*named])}. Give each passage one `text`."
        )
    extra = _named(named.get("metadata") or named.get("meta"), ())
    ids = (plain(fields.get(key)) for key in _IDS for fields in (named, extra))
    title = as_text("title", plain(named.get("title")) or extra.get("title")).strip()
    return Passage(max(texts), next((str(id) for id in ids if id is not None), None), title or None)


def as_messages(field: str, given: Any) -> Iterator[Message]:
    for item in _listed(field, given) if plain(given) is not None else ():
        match item:
            case str() if item is given and field == "messages":
                yield Message("user", as_text(field, item))
            case [str(role), content] if role.lower() in _ROLE_NAMES:
                yield _message(field, {"role": role, "content": content})
            case [str(asked), str(answered)]:
                yield Message("user", as_text(field, asked))
                yield Message("assistant", as_text(field, answered))
            case _:
                yield _message(field, item)


def _message(field: str, given: Any) -> Message:
    named = _named(given, _MESSAGE)
    roles = [named.pop(key, None) for key in ("role", "from", "type")]
    role = next((getattr(role, "value", role) for role in roles if role), None)
    contents = [named.pop(key) for key in ("blocks", "content", "value", "text") if key in named]
    if not isinstance(role, str) or not (contents or "tool_calls" in named):
        raise InputError(f'`{field}` has {quote(given)}. Write {{"role": ..., "content": ...}}.')
    others = {key: value for key, value in named.items() if plain(value)}
    if "tool_calls" in others:
        others["tool_calls"] = [*map(_tool_call, _listed(field, others["tool_calls"]))]
    content = as_content(field, contents[0] if contents else "")
    return Message(_ROLES.get(role.lower(), role.lower()), content, json.dumps(others, default=str))


def _tool_call(given: Any) -> dict[str, Any]:
    """As chat templates expect it. OpenAI's arguments are a string, and LangChain's `args`."""
    call = _named(given, ("id", "function", "name", "args"))
    function = _named(call.get("function") or call, ("name", "arguments"))
    arguments: Any = function.get("arguments", function.get("args"))
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    function = {"name": function.get("name"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _listed(field: str, given: Any) -> list[Any]:
    if isinstance(given, set | frozenset):
        raise InputError(f"`{field}` is a set, which has no order. Give a list.")
    given = given.tolist() if hasattr(given, "tolist") else given
    return [*given] if isinstance(given, list | tuple | Iterator) else [given]


def _named(given: Any, attributes: tuple[str, ...]) -> dict[str, Any]:
    """A dict's fields, or these attributes of an object. A text or a number has none."""
    if not isinstance(given, Mapping):
        names = () if isinstance(given, str | bytes) else attributes
        given = {name: getattr(given, name) for name in names if hasattr(given, name)}
    named = {field_name(key): value for key, value in reversed([*given.items()])}
    # A node with its score, and the envelopes in which LangChain and LlamaIndex serialise.
    envelope = "kwargs" if "lc" in named else "data" if named.keys() == {"type", "data"} else "node"
    return (envelope in named and _named(named[envelope], attributes)) or named
