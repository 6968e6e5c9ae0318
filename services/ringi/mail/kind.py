"""Whether a person sent an email. The body is never evidence: people mention being away.

In doubt the answer is `human`. An ignored order is lost, while a loop meets the rate limit.
"""

import re
from typing import Literal

from ringi.mail.headers import Headers
from ringi.mail.reply import MARKER_HEADER, run_of_message_id

_DAEMON = re.compile(r"(?:^|<)(?:mailer[-_]?daemon|mail[-_.]daemon)(?:@|>|$)", re.I)
_SYSTEM = re.compile(r"post_?master|daemon|no-?reply|mail (?:delivery|administrator)|<>", re.I)
_FAILURE = re.compile(
    r"\W*(?:undeliver|returned mail|failure notice|non-?delivery|mail system error"
    r"|(?:mail |message )?delivery (?:status|fail|has fail|delay|report|notification|error)"
    r"|(?:mail|message) (?:could not|not deliver|undeliver)|配信不能|配信エラー|送信エラー"
    r"|メールエラー|メール送信エラー|メール配信エラー|エラー通知)",
    re.I,
)
# At the start only: "Re: Automatic reply: …" is a person answering one.
_AUTOMATIC = re.compile(
    r"[\[【(（]?(?:auto(?:matic|mated)?[- ]?(?:reply|response)|out of (?:the )?office auto ?reply"
    r"|automatische antwort|réponse automatique|respuesta automática|自动回复|자동 회신"
    r"|(?:自動(?:応答|返信)|不在通知)(?:メール)?|開封済み?|開封通知|開封確認)\s*(?:[:：\]】)）]|$)",
    re.I,
)
# People write these too, so they count only in answer to a message.
_MAYBE_AUTOMATIC = re.compile(
    r"(?:out of (?:the )?office|read|not read|read receipt|未開封|不在)\s*[:：]", re.I
)
_RESPONDER_HEADERS = frozenset(
    (MARKER_HEADER.lower(), "x-autoreply", "x-autorespond", "x-autoresponder", "x-apple-action")
)


def kind_of(
    headers: Headers, sender: str | None, subject: str, message_id: str | None
) -> Literal["human", "auto_reply", "bounce"]:
    content_type = headers.get("content-type", "").lower()
    report = content_type.startswith("multipart/report")
    submitted = headers.get("auto-submitted", "no").strip().lower()
    automatic = not submitted.startswith("no") and bool(submitted)
    no_return = headers.get("return-path", "").strip() == "<>"
    written_from = headers.get("from", "")[:500].strip()

    if (
        (report and "delivery-status" in content_type)
        or "x-failed-recipients" in headers
        or _DAEMON.search(sender or written_from)
        or (_FAILURE.match(subject) and (report or no_return or _SYSTEM.search(written_from)))
        or (no_return and written_from.lower().startswith("postmaster"))
    ):
        return "bounce"
    is_answer = "in-reply-to" in headers or "references" in headers
    if (
        report
        or submitted.startswith(("auto-replied", "auto-notified"))
        or not _RESPONDER_HEADERS.isdisjoint(headers)
        or headers.get("precedence", "").strip().lower() in ("auto_reply", "auto-reply")
        or (message_id and run_of_message_id(message_id))
        or _AUTOMATIC.match(subject)
        # Web forms and purchasing systems send auto-generated orders, but not as answers.
        or (no_return and "reply-to" not in headers)
        or (automatic and is_answer)
        or ((is_answer or automatic) and _MAYBE_AUTOMATIC.match(subject))
    ):
        return "auto_reply"
    return "human"
