"""Bytes to text, in the charset that the sender declared. Nothing is guessed."""

import re

from ringi.mail.limits import Unreadable

# Labels in use that the parser does not know, or takes for Windows-1252, under the name of a
# charset that contains them.
_LABELS = {
    **dict.fromkeys(("", "us-ascii", "ascii", "ansi_x3.4-1968", "cp65001"), "utf-8"),
    **dict.fromkeys(("cp932", "cp-932", "windows-932", "x-ms-cp932", "shiftjis"), "shift_jis"),
    **dict.fromkeys(("cp50220", "cp50221", "iso-2022-jp-ms", "iso2022jp"), "iso-2022-jp"),
    **dict.fromkeys(("iso-2022-jp-1", "iso-2022-jp-2", "iso-2022-jp-3"), "iso-2022-jp"),
    **dict.fromkeys(("cp51932", "eucjp", "eucjp-ms", "eucjp-win"), "euc-jp"),
    "cp949": "euc-kr",
    "cp936": "gbk",
    "cp950": "big5",
    "latin-1": "latin1",
}
# Mailers join pieces that each end in ASCII, and the parser calls two escapes in a row an error.
_IDLE_ESCAPE = re.compile(rb"\x1b(?:\([BJI]|\$[B@])(?=\x1b[($])")
_CHARSET = re.compile(r"""charset\s*+=\s*+["']?([^\s;"']{1,40})""", re.I)
_C1_CONTROL = re.compile("[\x80-\x9f]")


def charset_in(content_type: str) -> str:
    found = _CHARSET.search(content_type)
    return found[1] if found else ""


def decode(data: bytes, charset: str) -> str:
    """Raises `Unreadable`, naming the charset, unless the bytes are what it says they are."""
    from fast_mail_parser import parse_email

    label = re.sub(r"[^a-z0-9_.:-]", "?", charset.lower()[:40])
    known = _LABELS.get(label, label)
    if known == "iso-2022-jp":
        data = _IDLE_ESCAPE.sub(b"", data)
    head = f'Content-Type: text/plain; charset="{known}"\r\n\r\n'
    text = "".join(parse_email(head.encode() + data).text_plain)
    if known == "utf-8":
        garbled = text.count("\ufffd") > data.count("\ufffd".encode())
    else:
        # Most charsets accept any bytes, so a false label does not always leave U+FFFD behind.
        garbled = "\ufffd" in text or bool(_C1_CONTROL.search(text)) or is_wide_utf8(data)
    if garbled or has_jis_escapes(text):
        raise Unreadable(
            f"could not be decoded in its declared charset, {label}"
            if label
            else "declares no charset and is not UTF-8"
        )
    return text


def has_jis_escapes(text: str) -> bool:
    return "\x1b" in text and any(shift in text for shift in ("\x1b$", "\x1b(I"))


def is_wide_utf8(data: bytes) -> bool:
    """Whether the bytes are UTF-8 beyond ASCII, which text in other charsets hardly ever is."""
    return not data.isascii() and len(data.decode(errors="ignore").encode()) == len(data)
