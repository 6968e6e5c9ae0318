"""Plain text with its lines as the sender meant them."""

import re

from ringi.mail.headers import INVISIBLE
from ringi.mail.limits import MAX_TEXT, Unreadable

_UNUSUAL = re.compile(f"[\x0b\x0c\x85\u2028\u2029\xa0{INVISIBLE}]")
_COLOUR = re.compile(r"\x1b\[[\d;]*+m")
_ORDINARY = b"\t\n" + bytes(range(32, 127))
_MEANT = {**dict.fromkeys("\x0b\x0c\x85\u2028\u2029", "\n"), "\xa0": " "}


def check_length(text: str, limit: int = MAX_TEXT) -> None:
    if len(text) > limit:
        raise Unreadable(
            f"is too long for the model: {len(text):,} characters, where the limit is {MAX_TEXT:,}"
        )


def tidy(text: str) -> str:
    """One kind of line ending, and nothing invisible. Never NFKC: ①30個 would become 130個."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii() or text.encode().translate(None, _ORDINARY):
        text = _COLOUR.sub("", text) if "\x1b" in text else text
        text = _UNUSUAL.sub(lambda found: _MEANT.get(found[0], ""), text)
    if " \n" in text:
        text = "\n".join(line.rstrip(" ") for line in text.split("\n"))
    return text.rstrip().lstrip("\n")


def unflow(text: str, *, delete_space: bool) -> str:
    """Join the lines that `format=flowed` (RFC 3676) broke, perhaps in the middle of a code."""
    paragraphs: list[tuple[int, list[str]]] = []
    flowing = False
    for line in text.replace("\r\n", "\n").split("\n"):
        content = line.lstrip(">")
        depth = len(line) - len(content)
        content = content.removeprefix(" ")
        signature = content == "-- "
        if not flowing or signature or depth != paragraphs[-1][0]:
            paragraphs.append((depth, []))
        flowing = content.endswith(" ") and not signature
        paragraphs[-1][1].append(content[:-1] if flowing and delete_space else content)
    return "\n".join(
        (">" * depth + " " if depth else "") + "".join(pieces) for depth, pieces in paragraphs
    )
