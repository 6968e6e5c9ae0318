"""The dates and numbers in a piece of Japanese or English text."""

import re
from typing import NamedTuple

from ringi.examples.stock_desk.codes import CODE, narrow

Day = tuple[int | None, int, int]
"""Year if it is given, month, day."""

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = (
    r"(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May|MAY)|june?|july?"
    r"|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY = r"(?P<d>\d{1,2})(?:st|nd|rd|th)?(?!\d)"
_YEAR = r"(?:,?[ -](?P<y>20\d\d)(?!\d))?"
_DATES = [
    re.compile(rf"(?<!\d){pattern}", re.IGNORECASE)
    for pattern in (
        r"(?P<y>\d{4})[-/.](?P<m>\d{1,2})[-/.](?P<d>\d{1,2})(?!\d)",
        r"(?:(?:(?P<y>\d{4})|令和 ?(?P<reiwa>\d{1,2})) ?年 ?)?"
        r"(?P<m>\d{1,2}) ?月 ?(?P<d>\d{1,2}) ?日",
        rf"\b{_MONTH} (?:the )?{_DAY}{_YEAR}",
        rf"{_DAY}[ -](?:of )?{_MONTH}{_YEAR}",
        r"(?P<either>\d{1,2})[/.-](?P<d>\d{1,2})[/.-](?P<y>\d{4})(?!\d)",
        r"(?P<either>\d{1,2})/(?P<d>\d{1,2})(?!\d)",
    )
]
_LIST_MARK = re.compile(r"^[ \t]*\(?\d{1,2}[.)] ", re.MULTILINE)
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15}")
_KANJI_COUNT = re.compile(r"[一二三四五六七八九十百千万]{1,12}(?=[個本台枚点箱])")


class Figures(NamedTuple):
    dates: dict[str, set[Day]]
    """Each date as it is written, and what it could mean: 1/2 has two readings."""
    numbers: set[int]


def figures_in(text: str) -> Figures:
    text = _LIST_MARK.sub(" ", CODE.sub(" ", narrow(text)))
    dates: dict[str, set[Day]] = {}
    for pattern in _DATES:
        dates |= {found[0]: _readings(found.groupdict()) for found in pattern.finditer(text)}
        text = pattern.sub(" ", text)
    numbers = {int(digits.replace(",", "")) for digits in _NUMBER.findall(text)}
    return Figures(dates, numbers | set(map(_kanji_value, _KANJI_COUNT.findall(text))))


def same_day(one: Day, other: Day) -> bool:
    return one[1:] == other[1:] and (one[0] == other[0] or None in (one[0], other[0]))


def _readings(parts: dict[str, str]) -> set[Day]:
    year = int(parts["y"]) if parts.get("y") else None
    if parts.get("reiwa"):
        year = 2018 + int(parts["reiwa"])
    day = int(parts["d"])
    if parts.get("either"):
        return {(year, int(parts["either"]), day), (year, day, int(parts["either"]))}
    month = _MONTHS.index(parts["name"][:3].lower()) + 1 if "name" in parts else int(parts["m"])
    return {(year, month, day)}


def _kanji_value(text: str) -> int:
    for unit, size in (("万", 10_000), ("千", 1000), ("百", 100), ("十", 10)):
        high, found, low = text.partition(unit)
        if found:
            return (_kanji_value(high) or 1) * size + _kanji_value(low)
    return int("".join(str("一二三四五六七八九".index(digit) + 1) for digit in text) or 0)
