import base64
import json

import msgspec
import pytest

from ringi.mail import EmailEvent, NotAnEmail, check_event_type, read_email
from tests.mail.building import event, message, plain


@pytest.mark.parametrize(
    "written",
    [
        "k@a.example",
        " Ken Sato <k@a.example> ",
        '"Sato, Ken" <k@a.example>',
        "Sato, Ken <k@a.example>",
        "佐藤（営業）<k@a.example>",
        "k@a.example (Ken)",
        '"boss@b.example <boss@b.example>" <k@a.example>',
        "boss@b.example <k@a.example>",
        "=?utf-8?Q?=3Cboss=40b.example=3E=2C?= <k@a.example>",
        {"name": "Ken", "email": "k@a.example"},
        [{"address": "k@a.example"}],
    ],
)
def test_the_sender_may_be_written_in_many_ways(written):
    assert event(**{"from": written}).sender == "k@a.example"


@pytest.mark.parametrize(
    "to", [["a@x.example", None, "B <b@x.example>"], "a@x.example, b@x.example",
           "A <a@x.example>; B <b@x.example>", "a@x.example; B <b@x.example>"]
)  # fmt: skip
def test_recipients_are_a_list_or_a_string(to):
    assert event(to=to).to == ("a@x.example", "b@x.example")


def test_nulls_unknown_fields_and_a_byte_order_mark_change_nothing():
    fields = dict.fromkeys(["id", "from", "to", "subject", "html", "metadata", "attachments"])
    value = json.dumps({**fields, "text": "A-10293?\r\n", "type": 3, "data": [1]})
    assert read_email(value.encode("utf-8-sig"), "application/json") == event()


def test_threading_comes_from_fields_or_headers():
    email = event(id=7, message_id="c@x", headers={"IN-REPLY-TO": "<b@x>"}, references=["<a@x>"])
    assert (email.id, email.message_id, email.references) == ("7", "<c@x>", ("<a@x>", "<b@x>"))


@pytest.mark.parametrize(
    "data",
    [
        {"data": {"text": "Send 50", "subject": "Order"}},
        {"data": json.dumps({"text": "Send 50", "subject": "Order"})},
        {"data_base64": base64.b64encode(message(plain("Send 50"))).decode()},
    ],
)
def test_a_cloudevents_envelope_is_opened(data):
    envelope = {"specversion": "1.0", "id": "e1", "type": "com.x.mail", "subject": "box", **data}
    email = read_email(json.dumps(envelope).encode())
    assert (email.id, email.subject, email.text) == ("e1", "Order", "Send 50")


def test_only_unknown_versions_of_our_own_type_are_refused():
    for fine in (None, "ringi.email.v1", "com.example.email.v9"):
        check_event_type(fine)
    with pytest.raises(NotAnEmail, match=r"ringi\.email\.v2"):
        event(specversion="1.0", type="ringi.email.v2", data={"text": "x"})


def test_the_event_has_a_schema():
    assert "from" in msgspec.json.schema(EmailEvent)["$defs"]["EmailEvent"]["properties"]
