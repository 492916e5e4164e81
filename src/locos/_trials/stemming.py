"""Porter's stemmer (1980), in the variant that ROUGE uses. A test holds it equal to NLTK's.

NLTK itself takes seconds to import, in every process that grades a reply.
"""

import re
from functools import lru_cache


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split(">") for pair in text.split())


_IRREGULAR = _pairs(
    "skies>sky dying>die lying>lie tying>tie news>news inning>inning innings>inning outing>outing "
    "outings>outing canning>canning cannings>canning howe>howe proceed>proceed exceed>exceed "
    "succeed>succeed"
)
_DOUBLE_SUFFIXES = _pairs(
    "ational>ate tional>tion enci>ence anci>ance izer>ize bli>ble entli>ent eli>e ousli>ous "
    "ization>ize ation>ate ator>ate alism>al iveness>ive fulness>ful ousness>ous aliti>al "
    "iviti>ive biliti>ble fulli>ful"
)
_SUFFIXES = _pairs("icate>ic ative> alize>al iciti>ic ical>ic ful> ness>")
_ENDING = re.compile(
    "(?:al|[ae]nce|er|ic|[ai]ble|ant|e?ment|ent|(?<=[st])ion|ou|ism|ate|iti|ous|i[vz]e)$"
)


@lru_cache(maxsize=2**16)
def stem(word: str) -> str:
    """Of a word in lower case that has four letters or more."""
    if word in _IRREGULAR:
        return _IRREGULAR[word]
    word = _uninflected(word)
    if len(word) > 2 and word[-1] == "y" and _shape(word)[-2] == "c":
        word = f"{word[:-1]}i"
    word = _replaced(word, {"alli": "al"})
    if word.endswith("logi") and _measure(word[:-3]):
        word = word[:-1]
    word = _replaced(_replaced(word, _DOUBLE_SUFFIXES), _SUFFIXES)
    if (ending := _ENDING.search(word)) and _measure(word[: ending.start()]) > 1:
        word = word[: ending.start()]
    if word.endswith("e") and _measure(word[:-1]) and not _is_short(word[:-1]):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and _measure(word[:-1]) > 1 else word


def _uninflected(word: str) -> str:
    if len(word) == 4 and word.endswith("ies"):
        return word[:-1]
    word = re.sub("(?<=ss)es$|(?<=i)es$|(?<!s)s$", "", word)
    if word.endswith("ied"):
        return word[:-1] if len(word) == 4 else word[:-2]
    if word.endswith("eed"):
        return word[:-1] if _measure(word[:-3]) else word
    root = re.sub("(?:ed|ing)$", "", word)
    if root == word or "v" not in _shape(root):
        return word
    if root[-2:] == 2 * root[-1] and _shape(root)[-1] == "c":
        return root if root[-1] in "lsz" else root[:-1]
    return f"{root}e" if root.endswith(("at", "bl", "iz")) or _is_short(root) else root


def _replaced(word: str, suffixes: dict[str, str]) -> str:
    """Only the first suffix that the word has is tried."""
    old = next(filter(word.endswith, suffixes), None)
    return word[: -len(old)] + suffixes[old] if old and _measure(word[: -len(old)]) else word


def _shape(word: str) -> str:
    """A c for each consonant and a v for each vowel. After a consonant, y is a vowel."""
    shape = ""
    for letter in word:
        shape += "v" if letter in "aeiou" or (letter == "y" and shape[-1:] == "c") else "c"
    return shape


def _measure(word: str) -> int:
    return _shape(word).count("vc")


def _is_short(word: str) -> bool:
    """One syllable with a short vowel, as in hop."""
    shape = _shape(word)
    return shape == "vc" or (_measure(word) == 1 and shape[-3:] == "cvc" and word[-1] not in "wxy")
