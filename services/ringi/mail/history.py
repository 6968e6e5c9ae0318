"""Telling quoted history from what is new, whichever mail client quoted it.

History leaves here with `>` before every line. A forward is not history: it is what the sender
wants read, so it loses the `>` that some clients give it.
"""

import re

from ringi.mail.reply import REPLY_PREFIX

_LONGEST_CUE = 400
_FORWARD_SUBJECT = re.compile(
    r"(?:\[[^\]]*\]\s*|【[^】]*】\s*)*+\[?(?:fwd?|転送|wg|tr)\s*[:：]", re.I
)
_FORWARD = re.compile(
    r"[-_=\s]*+(?:(?:begin )?forwarded (?:message|by .*)|転送(?:された)?(?:メッセージ|メール)"
    r"|以下[、,]?\s*転送(?:メッセージ|メール)?)[-_=:：\s]*+",
    re.I,
)
_ORIGINAL = re.compile(
    r"[-_=─]{2,}+\s*+(?:original (?:message|e?mail)|reply message|ursprüngliche nachricht"
    r"|message d'origine|(?:元の|オリジナル\s?の?|引用)(?:メッセージ|メール)"
    r"|以下[、,]?引用|原始邮件)\s*+[-_=─]{2,}+",
    re.I,
)
_FIELD = re.compile(
    r"\**+(?:(?P<sender>from|差出人|送信者|送信元|von|de|发件人)"
    r"|(?P<date>sent|date|送信日時|送信|送信日|日時|日付|gesendet|envoyé|发送时间)"
    r"|(?P<to>to|宛先|あて先|an|à|收件人)|(?P<subject>subject|件名|題名|betreff|objet|主题)"
    r"|cc|bcc|reply-to|返信先|importance|重要度|attachments)\s*+[:：]\**+\s*+",
    re.I,
)
_ATTRIBUTION = re.compile(
    r"(?:On\s.*wrote|Am\s.*schrieb.*|Le\s.*a écrit\s?|.*(?:書きました|のメール|のメッセージ)"
    r"|\d{4}\s?[年/.-].*(?:\.[A-Za-z]++ ?>|wrote))\s?[:：]|-++ ?On\s.*wrote:? ?-++"
)
# A client's attribution has a time or an address. "On Monday you wrote:" is a person's own.
_STAMP = re.compile(r"\d:\d\d|\w@\w")
_OTHER_QUOTE = re.compile(r"^(?:[ \u3000]{0,3}＞|[ \u3000]{1,3}>(?=[ >]|$))", re.M)
# Something that every introduction and forward above contains. Most short emails have none.
_CUES = re.compile(
    r"--|__|==|──|:\s*\n|：\s*\n|>|Forwarded|forwarded|FORWARDED|転送|Subject|subject|SUBJECT"
    r"|件名|題名|Betreff|Objet|主题"
)


def mark_history(text: str, subject: str) -> str:
    if "＞" in text or ">" in text:
        text = _OTHER_QUOTE.sub(">", text)
    if not _CUES.search(text):
        return text
    lines = text.split("\n")
    forwarding = bool(_FORWARD_SUBJECT.match(subject))
    replying = bool(REPLY_PREFIX.match(subject))
    written = False
    at = unquoted = 0
    while at < len(lines):
        line = lines[at].strip()
        if line.startswith(">") and at >= unquoted and len(line) <= _LONGEST_CUE:
            inner = line[1:].strip()
            if _opens_message(inner) if forwarding else not replying and _FORWARD.fullmatch(inner):
                unquoted, line = _unquote(lines, at), inner
        if not line or line[0] == ">" or len(line) > _LONGEST_CUE:
            written = written or bool(line)
            at += 1
            continue
        if _FORWARD.fullmatch(line):
            forwarding = True
        elif end := _end_of_introduction(lines, at):
            if forwarding or not (written or replying or _ORIGINAL.fullmatch(line)):
                # Inside a forward, the next message down is history unless it was forwarded too.
                if forwarding and at >= unquoted and end - at <= 2:
                    unquoted = _unquote(lines, end)
                forwarding = _forwards(lines[at:end])
            else:
                # When the client marks the quote itself, unmarked lines below are inline answers.
                below = _next_text(lines, end)
                if below == len(lines) or not lines[below].startswith(">"):
                    end = len(lines)
                lines[at:end] = map(quote, lines[at:end])
            at, written = end, True
            continue
        written = True
        at += 1
    return "\n".join(lines)


def quote(line: str) -> str:
    return f"> {line}".rstrip()


def _opens_message(line: str) -> bool:
    field = _FIELD.match(line)
    return bool(
        _FORWARD.fullmatch(line) or _ORIGINAL.fullmatch(line) or (field and field["sender"])
    )


def _unquote(lines: list[str], at: int) -> int:
    """Take one level of quoting off the quote that starts here, and return its end."""
    while at < len(lines) and (lines[at].startswith(">") or not lines[at]):
        lines[at] = lines[at][1:].removeprefix(" ")
        at += 1
    return at


def _next_text(lines: list[str], at: int) -> int:
    while at < len(lines) and not lines[at].strip():
        at += 1
    return at


def _forwards(introduction: list[str]) -> bool:
    fields = (_FIELD.match(line.strip()) for line in introduction)
    return any(f and f["subject"] and _FORWARD_SUBJECT.match(f.string, f.end()) for f in fields)


def _end_of_introduction(lines: list[str], at: int) -> int | None:
    """Where the lines end that a client wrote here to introduce another message, if it did."""
    line = lines[at].strip()
    if _ORIGINAL.fullmatch(line):
        return _fields(lines, at + 1)[0]
    if (field := _FIELD.match(line)) and field["sender"]:
        end, names = _fields(lines, at)
        # A shipping request has From, To and Date too, but no subject.
        whole = {"date", "subject"} <= names and ("to" in names or _STAMP.search(line))
        return end if whole and not (at and _FIELD.match(lines[at - 1].strip())) else None
    if _ATTRIBUTION.fullmatch(line):
        return at + 1 if _STAMP.search(line) else None
    if (line.startswith("On ") or line[:4].isdigit()) and at + 1 < len(lines):
        rest = lines[at + 1].strip()[:_LONGEST_CUE]
        wrapped = line.endswith("<") or rest == "wrote:" or "@" in rest.partition(" ")[0]
        if wrapped and _ATTRIBUTION.fullmatch(f"{line} {rest}") and _STAMP.search(line + rest):
            return at + 2
    return None


def _fields(lines: list[str], at: int) -> tuple[int, set[str | None]]:
    """The end of a block of header lines, and their kinds. Long recipient lists wrap."""
    end, names = at, set[str | None]()
    for index in range(at, min(at + 24, len(lines))):
        field = _FIELD.match(lines[index].strip())
        if field and not (field["sender"] and "sender" in names):
            end = index + 1
            names.add(field.lastgroup)
        elif field or index - end >= 4 or ("subject" in names and lines[index].strip()):
            break
    return end, names
