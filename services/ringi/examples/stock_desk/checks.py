"""Checks on a draft: every fact in it must come from the email or from a tool."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ringi import Email, ToolRecord
from ringi.examples.stock_desk.codes import codes_in, narrow
from ringi.examples.stock_desk.figures import figures_in, same_day

_CLAUSE_END = re.compile(r"(?<=[。!?;\n])|(?<=\.)\s|\b(?:but|however|so)\b|が、|ため、|ので、")
_ORDER_CLAIM = re.compile(
    r"\b(?:we|i)(?:'ve|’ve)? (?:\w+ ){0,3}?(?:(?:re|back-?)?ordered"
    r"|(?:placed|raised|submitted|put in) (?:\S+ ){0,3}?(?:re|back-?)?order)"
    r"|\border\b[^.]{0,80}?\b(?:is|was|been|are|were) (?:\w+ )?(?:placed|confirmed|submitted|made)"
    r"|\b(?:been|was|were) (?:\w+ )?(?:re|back-?)?ordered|\bon order\b|\border (?:placed|confirmed)"
    r"|(?:発注|注文|手配|取り?寄せ)[^。、]{0,8}?(?:(?:いた|致)?しました|ただきました|行いました|済|完了|確定|して(?:おり|い|あり)ます)",
    re.IGNORECASE,
)
_NOT_A_CLAIM = re.compile(
    r"\b(?:not|no|never|nothing|none|unable|cannot|if|once|when|until)\b|n['’]t\b"
    r"|ません|できず|見送|次第|場合|ご注文(?:を)?(?:いただ|頂)",
    re.IGNORECASE,
)


def states_only_known_facts(
    text: str, output: Any, email: Email, thread: str, records: Sequence[ToolRecord]
) -> str | None:
    files = (f"{a.name}\n{a.text or ''}" for a in email.attachments)
    asked = "\n".join([email.subject, email.text, thread, *files])
    # Only results count. Arguments are the model's own words, and would vouch for themselves.
    results = [r.result for r in records if r.status == "succeeded" or r.cause == "facts_changed"]
    told = json.dumps(
        [*results, *(r.result for r in records if r.status == "rejected")], ensure_ascii=False
    )

    stated_codes = {*codes_in(text), *output.item_codes}
    # What a picture or a PDF says cannot be checked here, so any code or quantity may be in it.
    unverifiable = any(a.is_media for a in email.attachments)
    problems = [] if unverifiable else sorted(stated_codes - set(codes_in(f"{asked}\n{told}")))

    stated, from_email, from_tools = figures_in(text), figures_in(asked), figures_in(told)
    days = [day for f in (from_email, from_tools) for days in f.dates.values() for day in days]
    for written, readings in stated.dates.items():
        if not any(same_day(reading, day) for reading in readings for day in days):
            problems.append(written)

    known = from_email.numbers | from_tools.numbers | {len(stated_codes)}
    if unverifiable:
        known |= {r.arguments["qty"] for r in records if r.tool == "place_order" and r.approval_id}
    stock = {r.get("in_stock", 0) for r in results if isinstance(r, dict)} | {0}
    ordered = {r.get("qty", 0) for r in results if isinstance(r, dict)} | {0}
    # A shortfall, what is left over, or what there will be once an order is in.
    available = {have + coming for have in stock for coming in ordered}
    for number in sorted(stated.numbers - known - available):
        if not any({have + number, have - number} & from_email.numbers for have in available):
            problems.append(str(number))

    if problems:
        return f"It states {', '.join(problems)}, which neither the email nor a tool gave."
    return None


def claims_only_real_orders(text: str, thread: str, records: Sequence[ToolRecord]) -> str | None:
    orders = [r.arguments for r in records if (r.tool, r.status) == ("place_order", "succeeded")]
    ordered = {order["item_code"] for order in orders}
    for write in re.findall(r"<write>(.*?)</write>", thread):
        if '"status":"succeeded"' in write:
            ordered.update(codes_in(write))

    for clause in _CLAUSE_END.split(narrow(text)):
        if _ORDER_CLAIM.search(clause) and not _NOT_A_CLAIM.search(clause):
            named = set(codes_in(clause))
            if not ordered or named - ordered:
                return f"It says {clause.strip()!r}, but no such order was placed."
    return None
