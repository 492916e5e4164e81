"""What stands between a text and the words that continue it: a space, or nothing."""

import regex

_NEVER_SPACED = regex.compile(
    r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Ps}\p{Pi}：？。，、！；ー]$"
)
# key=, path/, <tag>, $, #, and the start of a quotation or of emphasis.
_BINDS = regex.compile(r"""(?:\w[=/\\_>-]|[\p{Sc}#@]|(?<![^\s(\[{=:,])'|(?<!\S)\*\*?)$""")


def gap(text: str, words: str, *, typed: bool) -> str:
    """A space only where prose needs one. ``typed``: the text's end is the user's, so any sign."""
    end = text[-1:]
    if not end or not words or words[0].isspace() or _NEVER_SPACED.match(end):
        return ""
    if not typed or end.isalnum():
        return " "
    line = text[text.rfind("\n") + 1 :]
    if end in '"`':
        return "" if line.count(end) % 2 else " "
    # After "key=", the words follow as they do elsewhere in the text.
    if f"{end} {words}" in text:
        return " "
    return "" if end + words in text or _BINDS.search(line[-3:]) else " "
