"""Spreadsheets respell numbers (007 as 7, 3.50 as 3,5), but a model copies the evidence."""

import re
from decimal import Context, Decimal

import numpy as np

from locos._probes.words import ungrouped

_NUMBER = re.compile(r"(?<![0-9a-z.])-?[0-9]+(?: [0-9]{3}(?![0-9]))*(?:[.,'][0-9]+)*")
_EXPONENT = re.compile(r"-?[0-9](?:[.,][0-9]+)?e[+-]?[0-9]{1,3}")
_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]*[1-9])?")


def spellings(answer: str, evidence: str) -> list[str]:
    """The answer as typed and, if it is a number that the evidence spells otherwise, that too."""
    typed = answer.strip().lower()
    if not (_NUMBER.fullmatch(typed) or _EXPONENT.fullmatch(typed)):
        return [answer]
    same = {number for number in _NUMBER.findall(evidence.lower()) if _same(typed, number)}
    if len(same) != 1 or typed in same:
        return [answer]
    # A plain number has no spelling of its own, so the evidence's is the one to expect.
    return [*same, answer] if _PLAIN.fullmatch(typed) else [answer, *same]


def _same(written: str, number: str) -> bool:
    if not _EXPONENT.fullmatch(written):
        return not _values(written).isdisjoint(_values(number))
    rounded = Decimal(written.replace(",", "."))
    return rounded in map(Context(prec=len(rounded.as_tuple().digits)).plus, _values(number))


def _values(number: str) -> set[Decimal]:
    """What the number may mean, with a decimal point and with a decimal comma. 1,000 is not 1."""
    number = ungrouped(number)
    values = set()
    for point, separator in ((".", "[,' ]"), (",", "[.' ]")):
        if re.fullmatch(rf"-?\d{{1,99}}(?:{separator}\d{{3}}){{0,33}}(?:[{point}]\d+)?", number):
            values.add(Decimal(re.sub(separator, "", number).replace(point, ".")))
    return values


def as_entered(answer: str, text: str) -> str:
    """A date or a float32, as it was before pandas wrote it out. The text's own spelling stays."""
    if answer in text:
        return answer
    if re.fullmatch(r"-?\d{5,8}00000", answer):  # In JSON, a date is in milliseconds by default.
        day = str(np.datetime64(int(answer), "ms")).removesuffix("T00:00:00.000")
        return day if day in text else answer
    if re.fullmatch(r"-?\d{1,6}\.\d{4,20}[1-9]", answer):
        wide, short = float(single := np.float32(answer)), str(single)
        was_single = float(answer) in (wide, float(f"{wide:.16g}"), round(wide, 10))
        # An exact fraction such as 16384.0625 is a float32 too, but hardly shorter as one.
        return short if was_single and len(short) <= len(answer) - 4 else answer
    return re.sub(r"(?<=^\d{4}-\d\d-\d\d)[T ]00:00:00(?:\.0+)?$", "", answer)
