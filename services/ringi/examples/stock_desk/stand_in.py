"""A stand-in for a model, so that stock-desk can be tried with no key.

It is a few rules, not a model. It reads the real email and the real tool results, but shows
nothing about how well a model would do the job.
"""

import re
from typing import Any

from ringi.examples.stock_desk.codes import codes_in, narrow
from ringi.testing import Conversation, PastCall, ScriptedReply, answer, tool_call

MODEL = "openai-chat:stand-in"
"""It speaks any protocol. This one's SDK is imported a second sooner than Anthropic's."""

_SECTION = re.compile(r"<(headers|body)-(\w+)>\n(.*?)\n</\1-\2>", re.DOTALL)
_MISTYPED = re.compile(r"\b[A-Z]-(?=\d*[Ol])[\dOl]{5}\b")
_QUANTITY = re.compile(r"(?<![\d-])(\d[\d,]{0,6}) ?(?:個|本|台|units?\b|pieces\b|pcs\b|x\b)")
_ORDERING = re.compile(r"注文|発注|手配|\border\b", re.IGNORECASE)


def stand_in(conversation: Conversation) -> ScriptedReply:
    sections = _SECTION.findall(conversation.user_texts[0])
    body = narrow("\n".join(text for kind, _, text in sections if kind == "body"))
    subject = "".join(re.findall("^Subject: .*", sections[0][2], re.MULTILINE))
    if not (codes := [*codes_in(body), *_MISTYPED.findall(body)] or codes_in(subject)):
        return tool_call("hand_off", reason="The email names no item code.")

    made = {(call.name, call.arguments.get("item_code")): call for call in conversation.calls}
    quantities = [int(found.replace(",", "")) for found in _QUANTITY.findall(body)]
    japanese = bool(re.search("[ぁ-んァ-ン]", body))
    lines, found_codes = [], []
    for position, code in enumerate(codes):
        if (lookup := made.get(("lookup_stock", code))) and lookup.is_error:
            code = code[0] + code[1:].replace("O", "0").replace("l", "1")
        if not (lookup := made.get(("lookup_stock", code))):
            return tool_call("lookup_stock", item_code=code)
        if lookup.is_error:
            lines.append(f"{code} は見つかりません。" if japanese else f"We cannot find {code}.")
            continue
        stock, order = lookup.json(), made.get(("place_order", code))
        shortfall = (quantities[position:] or [0])[0] - stock["in_stock"]
        if shortfall > 0 and _ORDERING.search(body) and not order:
            return tool_call("place_order", item_code=code, qty=shortfall)
        lines.append(_describe(stock, shortfall > 0, order, japanese))
        found_codes.append(code)

    greeting = "お問い合わせありがとうございます。" if japanese else "Thank you for your email."
    return answer(text="\n".join([greeting, *lines]), output={"item_codes": found_codes})


def _describe(stock: dict[str, Any], short: bool, order: PastCall | None, japanese: bool) -> str:
    code, count, arrival = stock["item_code"], stock["in_stock"], stock["next_arrival"]
    sentences = [(f"{code} の在庫は {count} 個です。", f"We have {count} of {code} in stock.")]
    if arrival and (short or not count):
        sentences.append((f"次回入荷は {arrival} の予定です。", f"More arrive on {arrival}."))
    if order and order.is_error:
        sentences.append(("不足分は手配できませんでした。", "We could not order the rest."))
    elif order:
        # The result has the last word, since an approver may have changed the quantity.
        qty = [order.arguments["qty"], *re.findall(r'"qty":(\d+)', order.result)][-1]
        sentences.append((f"不足分として {qty} 個を発注しました。", f"We have ordered {qty} more."))
    return "".join(ja for ja, _ in sentences) if japanese else " ".join(en for _, en in sentences)
