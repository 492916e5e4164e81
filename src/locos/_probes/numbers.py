"""Spreadsheets respell numbers (007 as 7, 3.50 as 3,5), but a model copies the evidence."""

import re
from decimal import Context, Decimal

from locos._probes.words import fold, mentions

_NUMBER = re.compile(r"(?<![0-9a-z.])-?[0-9]+(?: [0-9]{3}(?![0-9]))*(?:[.,'][0-9]+)*")
_EXPONENT = re.compile(r"-?[0-9](?:[.,][0-9]+)?e[+-]?[0-9]{1,3}")


def spellings(answer: str, evidence: str) -> list[str]:
    """The answer, spelt as in the evidence if it is a number that appears there in another form."""
    written = fold(answer)
    if not (_NUMBER.fullmatch(written) or _EXPONENT.fullmatch(written)):
        return [answer]
    for number in _NUMBER.findall(fold(evidence)):
        if number == written or (_same(written, number) and not mentions(evidence, [answer])):
            # A model may still leave out the separators, as the user did.
            bare = number != written == re.sub(r"[,.' ]", "", number)
            return [number, written] if bare else [number]
    return [answer]


def _same(written: str, number: str) -> bool:
    if not _EXPONENT.fullmatch(written):
        return not _values(written).isdisjoint(_values(number))
    rounded = Decimal(written.replace(",", "."))
    return rounded in map(Context(prec=len(rounded.as_tuple().digits)).plus, _values(number))


def _values(number: str) -> set[Decimal]:
    """What the number may mean, with a decimal point and with a decimal comma."""
    values = set()
    for point, separator in ((".", "[,' ]"), (",", "[.' ]")):
        if re.fullmatch(rf"-?\d{{1,99}}(?:{separator}\d{{3}}){{0,33}}(?:[{point}]\d+)?", number):
            values.add(Decimal(re.sub(separator, "", number).replace(point, ".")))
    return values
