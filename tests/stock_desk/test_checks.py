"""What stock-desk's draft checks let through, and what they stop."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from ringi import Email, ToolRecord
from ringi.examples.stock_desk import Reply
from ringi.examples.stock_desk.checks import claims_only_real_orders, states_only_known_facts
from ringi.examples.stock_desk.codes import ItemCode

EMAIL = Email("①Ａ－１０２９３ を千二百個、3月5日までにお願いします。PO 77120")
STOCK = {"item_code": "A-10293", "in_stock": 120, "next_arrival": "2027-01-16"}
LOOKUP = ToolRecord(0, "1.0", "lookup_stock", {"item_code": "A-10293"}, "succeeded", STOCK)
ORDERED = {"item_code": "A-10293", "qty": 400}
ORDER = ToolRecord(0, "2.0", "place_order", ORDERED, "succeeded", ORDERED | {"order_id": "PO-0007"})
REJECTED = ToolRecord(0, "2.0", "place_order", ORDERED, "rejected", "A person rejected this.")


def facts_problem(text: str, *records: ToolRecord) -> str | None:
    return states_only_known_facts(text, Reply(item_codes=[]), EMAIL, "", [LOOKUP, *records])


@pytest.mark.parametrize(
    "text",
    [
        "We have 120 of A-10293, so you are 1,080 short of 1,200 for PO 77120.",
        "Ａ−１０２９３の在庫は１２０個で、1080個不足します。",
        "More come on January 16, 2027 (16th Jan; 1/16; 16/01/2027; 2027/1/16).",
        "入荷は2027年1月16日（令和9年1月16日）で、3月5日に間に合います。",
        "1. We have 120.\n2. We ordered 400 as PO-0007, making 520, which leaves 680.",
        "You may 120% rely on it.",
    ],
)
def test_facts_that_follow_from_the_email_or_a_tool_pass(text: str) -> None:
    assert facts_problem(text, ORDER) is None


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("We have 500 of A-10293.", "500"),
        ("We have 16 of A-10293.", "16"),
        ("在庫は五百個です。", "500"),
        ("We have 120 of A-10294.", "A-10294"),
        ("More come on January 17.", "January 17"),
        ("入荷は2028年1月16日です。", "2028年1月16日"),
        ("400 are on their way.", "400"),
    ],
)
def test_an_invented_fact_is_named(text: str, named: str) -> None:
    assert named in facts_problem(text, REJECTED)


@pytest.mark.parametrize(
    "text",
    [
        "We have ordered the rest.",
        "We've now placed an order for A-10293.",
        "Your order for A-10293 has been placed.",
        "We do not have enough, so the rest was ordered.",
        "The remainder is on order.",
        "不足分を発注いたしました。",
        "在庫が足りませんので、不足分は手配済みです。",
    ],
)
def test_a_claimed_order_must_have_happened(text: str) -> None:
    assert claims_only_real_orders(text, "", [REJECTED])
    assert claims_only_real_orders(text, "", [ORDER]) is None


@pytest.mark.parametrize(
    "text",
    [
        "We have not ordered the rest.",
        "No order has been placed.",
        "Thank you for your order.",
        "Once the order is placed, we will write again.",
        "ご注文いただきましたA-10293は、発注できませんでした。",
    ],
)
def test_talking_about_an_order_is_no_claim(text: str) -> None:
    assert claims_only_real_orders(text, "", [REJECTED]) is None


def test_one_order_does_not_vouch_for_another() -> None:
    assert claims_only_real_orders("We have ordered B-20417.", "", [ORDER])


@given(
    letter=st.sampled_from("aAａＡ"),
    dash=st.sampled_from([*"-‐‑‒–—―−ー－ｰ﹣─", "", " ", " - "]),
    digits=st.sampled_from(["10293", "１０２９３"]),
)
def test_a_code_is_the_same_however_it_is_typed(letter: str, dash: str, digits: str) -> None:
    assert TypeAdapter(ItemCode).validate_python(f" {letter}{dash}{digits}\u3000") == "A-10293"


@pytest.mark.parametrize("typed", ["A-1029", "A-102934", "A-1O293", "10293", "A-①0293"])
def test_a_near_miss_is_refused_and_not_guessed_at(typed: str) -> None:
    with pytest.raises(ValidationError):
        TypeAdapter(ItemCode).validate_python(typed)
