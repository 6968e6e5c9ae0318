"""The parser's tree of parts, with what it handles badly kept away from it."""

import binascii
import re
from itertools import islice

from fast_mail_parser import ParseError, PyLazyMimePart, parse_email_tree

from ringi.mail.headers import one_line
from ringi.mail.limits import (
    MAX_DEPTH,
    MAX_ENCODED_WORDS,
    MAX_HEADER_BYTES,
    MAX_PARTS,
    NotAnEmail,
    Unreadable,
    check_headers,
    check_structure,
)

# It opens attached messages by itself, copying each, 256 deep, and fails the whole email if one is
# damaged. Under another name it leaves them to us.
_ATTACHED = re.compile(rb"(\n(?i:content-type:\s{0,9}message/))((?i:rfc822))")
_CLOSED = b"x-left-to-ringi-"
# It silently drops every byte of quoted-printable that should have been escaped and was not.
_QUOTED = re.compile(rb"(\n(?i:content-transfer-encoding:)\s{0,9})((?i:quoted-printable))")
_PADDED_BREAK = re.compile(rb"=[ \t]++(?=\r?\n)")
# It ends a part at any line that starts with the boundary, such as an inner part's `boundary_alt`.
_BOUNDARY = re.compile(
    rb"""boundary(?:\*0)?\s{0,9}=\s{0,9}(?:"([^"\r\n]{1,200})"|([^\s;"]{1,200}))"""
)
_BLANK_LINE = re.compile(rb"\n\r?\n")
_PADDING = b"=_x-padding_="


def parse_tree(raw: bytes) -> PyLazyMimePart:
    lower = raw.lower()
    declared = list(islice(_BOUNDARY.finditer(lower), MAX_PARTS + 1))
    # Rough counts, since the parser would build every part before we could count them.
    check_structure(max(len(declared), raw.count(b"\n--") // 200), 0)
    if len(raw) > 2**20:
        check_structure(0, lower.count(b"multipart/digest"))
    names = {raw[slice(*found.span(found.lastindex or 0))] for found in declared}
    prefixes = [a for a in names if any(b != a and b.startswith(a) for b in names)]
    if prefixes:
        raw = _pad(raw, prefixes[:MAX_DEPTH])
    _check_heads(raw, names)
    if b"message/rfc822" in lower:
        raw = _rename(_ATTACHED, raw)
    if b"quoted-printable" in lower:
        raw = _rename(_QUOTED, raw)
    return parse_email_tree(raw, mode="lazy")


def _rename(header: re.Pattern[bytes], raw: bytes) -> bytes:
    raw, count = header.subn(rb"\1%b\2" % _CLOSED, raw, count=MAX_PARTS + 1)
    check_structure(count, 0)
    return raw


def end_of_head(raw: bytes, start: int = 0) -> int:
    blank = _BLANK_LINE.search(raw, start, start + MAX_HEADER_BYTES + 1)
    return blank.start() if blank else len(raw)


def _check_heads(raw: bytes, boundaries: set[bytes]) -> None:
    """The parser's time on a header grows with the square of its length."""
    starts = [0]
    if boundaries:
        delimiter = re.compile(rb"\n--(?:%b)[^\n]{0,200}+" % b"|".join(map(re.escape, boundaries)))
        lines = list(islice(delimiter.finditer(raw), 2 * MAX_PARTS + 2))
        check_structure(len(lines) // 2, 0)
        starts += [line.end() for line in lines if not line[0].rstrip().endswith(b"--")]
    heads = [(start, end_of_head(raw, start)) for start in starts]
    check_headers(sum(end - start for start, end in heads))
    if sum(raw.count(b"=?", *head) for head in heads) > MAX_ENCODED_WORDS:
        raise NotAnEmail(f"The message's headers hold over {MAX_ENCODED_WORDS:,} encoded words.")


def _pad(raw: bytes, boundaries: list[bytes]) -> bytes:
    either = b"|".join(map(re.escape, boundaries))
    uses = rb'\n--(?:%b)(?=(?:--)?[ \t]*+(?:\r?\n|\Z))|=(?<=(?i:boundary=))"?(?:%b)(?=["\s;])'
    return re.sub(uses % (either, either), rb"\g<0>" + _PADDING, raw)


def content_of(part: PyLazyMimePart) -> bytes:
    encoding = header_of(part, "content-transfer-encoding").lower()
    if "uue" in encoding:
        raise Unreadable("is uuencoded")
    try:
        data = (part.content or b"").replace(_CLOSED, b"").replace(_PADDING, b"")
    except ParseError:
        raise Unreadable(f"is damaged: it is not valid {one_line(encoding, 40)}") from None
    if encoding.startswith("quoted-printable"):
        return binascii.a2b_qp(_PADDED_BREAK.sub(b"=", data))
    return data


def header_of(part: PyLazyMimePart, name: str) -> str:
    """The parser's header names are case-sensitive, and email's are not."""
    value = next((values[0] for key, values in part.headers.items() if key.lower() == name), "")
    return value.replace(_CLOSED.decode(), "")
