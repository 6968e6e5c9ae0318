import pytest

from tests.mail.building import event, plain, read


@pytest.mark.parametrize(
    ("kind", "subject", "headers"),
    [
        ("auto_reply", "Re: Order", ["auto-submitted: Auto-Replied"]),
        ("auto_reply", "Re: Order", ["Auto-Submitted: auto-generated", "In-Reply-To: <a@x>"]),
        ("auto_reply", "Re: Order", ["X-Autoreply: yes"]),
        ("auto_reply", "Automatic reply: Order", []),
        ("auto_reply", "【自動返信】お問い合わせ", []),
        ("auto_reply", "Read: Order", ["In-Reply-To: <a@x>"]),
        ("bounce", "Order", ["From: MAILER-DAEMON"]),
        ("bounce", "Undeliverable: Order", ["From: postmaster@x.example"]),
        ("bounce", "配信不能: 注文", ["Return-Path: <>"]),
        ("human", "RE: Automatic reply: Order", ["In-Reply-To: <a@x>"]),
        ("human", "Out of office: please ship before Friday", []),
        ("human", "Delivery status of order 12?", []),
        ("human", "自動応答装置の在庫", []),
        ("human", "Order", ["Auto-Submitted: no", "X-Auto-Response-Suppress: All"]),
        ("human", "Purchase order 12", ["Auto-Submitted: auto-generated"]),
        ("human", "Order", ["Precedence: list", "List-Id: <sales.us.example>"]),
    ],
)
def test_machines_are_told_from_people(kind, subject, headers):
    body = plain("I am out of the office next week, so please send 30 now.")
    assert read(body, *headers, subject=subject).kind == kind


def test_an_event_is_judged_by_its_headers_too():
    assert event(headers=[{"name": "Auto-Submitted", "value": "auto-replied"}]).kind == "auto_reply"
