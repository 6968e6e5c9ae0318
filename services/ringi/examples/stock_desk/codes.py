"""Item codes, as people really type them."""

import re
import unicodedata
from typing import Annotated

from pydantic import AfterValidator

# Hyphens, dashes, minus signs, box-drawing lines and the long-vowel mark all get typed for "-".
_DASH = "[-\u00ad\u058a\u2010-\u2015\u2043\u2212\u2500\u2501\u2e3a\u2e3b\u301c\u30a0\u30fc~_]"
CODE = re.compile(rf"(?<![A-Za-z0-9])([A-Za-z]) ?{_DASH}{{1,2}} ?(\d{{5}})(?!\d)")
_LOOSE = re.compile(rf"([A-Za-z])\s*{_DASH}*\s*([0-9]{{5}})")


def narrow(text: str) -> str:
    """Full-width letters and digits as ASCII. ① is dropped first, or ①30個 would be 130個."""
    kept = (" " if unicodedata.category(character) == "No" else character for character in text)
    return unicodedata.normalize("NFKC", "".join(kept))


def codes_in(text: str) -> list[str]:
    found = (f"{letter.upper()}-{digits}" for letter, digits in CODE.findall(narrow(text)))
    return list(dict.fromkeys(found))


def _normalise(code: str) -> str:
    if found := _LOOSE.fullmatch(narrow(code).strip()):
        return f"{found[1].upper()}-{found[2]}"
    raise ValueError("an item code is a letter, a dash and five digits, such as X-00000")


ItemCode = Annotated[str, AfterValidator(_normalise)]
