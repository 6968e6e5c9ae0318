"""A raw RFC 5322 message, walked part by part so that its text keeps its order."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence

from fast_mail_parser import ParseError, PyLazyMimePart, parse_email_tree

from ringi.core.email import Email
from ringi.mail.attachments import bare_type
from ringi.mail.contents import Contents
from ringi.mail.decoding import charset_in, decode, is_wide_utf8
from ringi.mail.headers import Headers, decode_words, one_line
from ringi.mail.limits import (
    MAX_HEADER_BYTES,
    MAX_TEXT,
    NotAnEmail,
    Unreadable,
    check_structure,
)
from ringi.mail.plaintext import unflow
from ringi.mail.wrappings import open_smime, open_tnef

_PREAMBLE = re.compile(rb"\s*+(?:From (?![ \t]*+:)[^\n]*+\n)?")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_HEADER = re.compile(rb"^([!-9;-~]++)[ \t]*+:(.*+(?:\n[ \t].*+)*+)", re.M)
_TELLTALES = frozenset(("message-id", "mime-version", "content-type", "received", "return-path"))
_EVERYDAY = frozenset(("from", "to", "subject", "date"))
_FLOWED = re.compile(r"""format\s*+=\s*+["']?flowed""", re.I)
_DELETE_SPACE = re.compile(r"""delsp\s*+=\s*+["']?yes""", re.I)
_SIGNATURES = ("pkcs7-signature", "pgp-signature", "/applefile")

# The parser opens attached messages by itself, copying each, 256 deep, and fails the whole email
# if one is damaged. Under another name it leaves them to us.
_ATTACHED = re.compile(rb"(\n(?i:content-type:\s{0,9}message/))(?i:rfc822)")
_CLOSED = b"x-unopened-rfc822"


def is_message(raw: bytes) -> bool:
    """The parser accepts anything, such as a note that begins "Order: 30"."""
    return _has_mail_headers(_raw_headers(_without_preamble(raw[:MAX_HEADER_BYTES])))


def read_message(raw: bytes, charsets: Sequence[str]) -> Email:
    if not is_message(raw):
        raise NotAnEmail(
            "This is not an email: it is neither a JSON object nor a message that starts with "
            'headers such as From and Subject. To send bare text, write {"text": "…"}.'
        )
    contents = Contents(charsets)
    try:
        return contents.email(*_read(contents, raw))
    except ParseError as error:
        raise NotAnEmail(f"The message cannot be parsed: {one_line(str(error))}.") from None


def open_container(contents: Contents, name: str, content_type: str, data: bytes) -> bool:
    """Read a file that holds a message or other files. False if it is not one."""
    declared = bare_type(content_type)
    is_attached = declared in ("message/rfc822", "message/global") or name.lower().endswith(".eml")
    contents.depth += 1
    try:
        if is_attached and is_message(data):
            place = len(contents.forwards)
            contents.forwards.insert(place, _read(contents, data))
            note = "This message is shown at the end of the body."
            contents.files.add_text(name or "forwarded.eml", "message/rfc822", len(data), note)
            return True
        return open_tnef(contents, data)
    except ParseError:
        contents.files.add_unseen(name, declared, len(data), "is a damaged message")
        return True
    finally:
        contents.depth -= 1


def _without_preamble(raw: bytes) -> bytes:
    raw = raw.removeprefix(BOM_UTF8)
    if b"\n" not in raw[:MAX_HEADER_BYTES].rstrip():
        raw = raw.replace(b"\r", b"\n")
    preamble = _PREAMBLE.match(raw)
    return raw[preamble.end() :] if preamble else raw


def _raw_headers(raw: bytes) -> dict[str, bytes]:
    if not _HEADER.match(raw):
        return {}
    end = _END_OF_HEAD.search(raw, 0, MAX_HEADER_BYTES)
    if not end and len(raw) > MAX_HEADER_BYTES:
        raise NotAnEmail(f"The message has more than {MAX_HEADER_BYTES // 2**10} KB of headers.")
    found = _HEADER.findall(raw, 0, end.start() if end else len(raw))
    return {name.decode().lower(): value for name, value in reversed(found)}


def _has_mail_headers(headers: dict[str, bytes]) -> bool:
    return (
        not _TELLTALES.isdisjoint(headers)
        or b"@" in headers.get("from", b"")
        or len(_EVERYDAY.intersection(headers)) > 1
    )


def _read(contents: Contents, raw: bytes) -> tuple[Headers, str]:
    raw = _without_preamble(raw)
    written = _raw_headers(raw)
    # A rough count first, since the parser would build every part before we could count them.
    check_structure(raw.count(b"\n--") // 200, contents.depth)
    if len(raw) > MAX_HEADER_BYTES:
        check_structure(0, raw.lower().count(b"multipart/digest"))
    root = parse_email_tree(_ATTACHED.sub(rb"\1" + _CLOSED, raw), mode="lazy")
    headers = {
        name: value.decode(errors="replace").replace("\r", "").replace("\n", "").strip()
        for name, value in written.items()
    }
    subject = written.get("subject", b"")
    if b"\x1b" in subject or not (subject.isascii() or is_wide_utf8(subject)):
        # Old mailers write the subject as they write the body, with no encoded words.
        try:
            headers["subject"] = decode(subject, _first_charset(root))
        except Unreadable as error:
            contents.fail("The subject", error)
    return headers, _walk(contents, root)


def _walk(contents: Contents, part: PyLazyMimePart) -> str:
    """The body text in a part. Whatever else it holds goes to `contents`."""
    contents.count_part()
    if part.content_type == "multipart/encrypted":
        contents.fail("The email", "is encrypted")
        return ""
    if not part.content_type.startswith("multipart/"):
        return _leaf(contents, part)
    if not part.children:
        contents.fail("The body", "is damaged: its MIME boundary appears nowhere in it")
    contents.depth += 1
    try:
        if part.content_type == "multipart/alternative":
            return _alternatives(contents, part.children)
        return "\n\n".join(filter(str.strip, (_walk(contents, child) for child in part.children)))
    finally:
        contents.depth -= 1


def _alternatives(contents: Contents, forms: list[PyLazyMimePart]) -> str:
    """One form's text and every form's files: Apple Mail puts attachments in the HTML form."""
    before = contents.unreadable
    plain, html, others = "", "", []
    for form in forms:
        if form.content_type == "text/html" and _is_body(form):
            contents.count_part()
            html = _text(contents, form) or html
        elif form.content_type == "multipart/related" and _opens_with_html(form):
            html = _text(contents, form.children[0]) or html
            others += [_walk(contents, child) for child in form.children[1:]]
        elif form.content_type == "text/plain" and not plain.strip():
            plain = _walk(contents, form)
        else:
            others.append(_walk(contents, form))
    if html.strip() or plain.strip():
        # A form that could not be decoded is no loss when another could, if that is no stub.
        if html.strip() or (len(plain.strip()) > 20 and "html" not in plain.lower()):
            contents.unreadable = before
        return contents.choose(plain, html) if html else plain
    return max(others, key=len, default="")


def _opens_with_html(part: PyLazyMimePart) -> bool:
    return bool(part.children) and part.children[0].content_type == "text/html"


def _leaf(contents: Contents, part: PyLazyMimePart) -> str:
    if _is_body(part):
        text = _text(contents, part)
        try:
            return contents.render(text) if part.content_type == "text/html" else text
        except Unreadable as error:
            contents.fail("The body", error)
            return ""
    if part.content_type.endswith(_SIGNATURES):
        return ""
    name, _ = decode_words(part.filename)
    declared = _header(part, "content-type") or part.content_type
    declared = declared.replace(_CLOSED.decode(), "rfc822")
    try:
        data = _content(part)
        if part.content_type.endswith("pkcs7-mime"):
            return _signed(contents, data)
    except Unreadable as error:
        contents.files.add_unseen(name, declared, part.encoded_size or 0, str(error))
    else:
        contents.attach(name, declared, data)
    return ""


def _signed(contents: Contents, data: bytes) -> str:
    contents.depth += 1
    try:
        return _read(contents, open_smime(data))[1]
    except Unreadable as error:
        contents.fail("The email", error)
        return ""
    finally:
        contents.depth -= 1


def _is_body(part: PyLazyMimePart) -> bool:
    return (
        part.content_type in ("text/plain", "text/html", "text", "")
        and (part.disposition or "").lower() != "attachment"
        and not part.filename
    )


def _text(contents: Contents, part: PyLazyMimePart) -> str:
    declared = _header(part, "content-type")
    try:
        data = _content(part)
        charset = charset_in(declared)
        if not charset and part.content_type == "text/html":
            charset = charset_in(data[:2048].decode("latin-1"))
        text = decode(data, charset)
        if _FLOWED.search(declared) and part.content_type == "text/plain":
            contents.flowed += len(text)
            if contents.flowed <= 2 * MAX_TEXT:
                return unflow(text, delete_space=bool(_DELETE_SPACE.search(declared)))
    except Unreadable as error:
        contents.fail("The body", error)
        return ""
    return text


def _content(part: PyLazyMimePart) -> bytes:
    encoding = _header(part, "content-transfer-encoding").lower()
    if "uue" in encoding:
        raise Unreadable("is uuencoded")
    try:
        return (part.content or b"").replace(_CLOSED, b"rfc822")
    except ParseError:
        raise Unreadable(f"is damaged: it is not valid {one_line(encoding, 40)}") from None


def _header(part: PyLazyMimePart, name: str) -> str:
    return next((values[0] for key, values in part.headers.items() if key.lower() == name), "")


def _first_charset(part: PyLazyMimePart) -> str:
    while part.children:
        part = part.children[0]
    return charset_in(_header(part, "content-type"))
