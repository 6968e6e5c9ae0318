"""The order run that every contender performs: its emails, its two tools, and proof that it ran.

A customer asks for a quantity of one item. The model calls `lookup_stock`, sees a shortage, calls
`place_order`, which waits for a durable approval that is given at once, and writes a reply.
"""

import os
import random
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path

import msgspec

from ringi.errors import RingiError

MODEL = "claude-sonnet-5-6"
INSTRUCTIONS = (
    "You answer a parts supplier's email. Look up the stock of the item that the customer asks "
    "about, order it if there is not enough, and then write a short reply."
)
LEDGER_VARIABLE = "BENCHMARK_LEDGER"
EMAIL_BYTES = 1024
ITEM_CODES = [f"A-{10_000 + 37 * number}" for number in range(500)]

_NAMES = ["Mika Sato", "Tom Hale", "Ana Ruiz", "Ken Mori", "Lena Vogt", "Omar Aziz", "Ivy Chen"]
_REMARKS = [
    "Our second assembly line reopens in {} days, and we would like the parts here before then.",
    "The last delivery came to gate {}, which suited the warehouse team very well.",
    "Please quote our reference {} on the invoice so that accounts can match it quickly.",
    "We have about {} left on the shelf, and they are going faster than we had planned.",
    "If you need to split the shipment, a first lot of {} would keep us going for now.",
    "Our buyer is away this week, so ring extension {} if anything is unclear.",
    "The drawings have not changed since revision {}, so the usual finish will do.",
    "Pallets should weigh less than {} kg, as the larger forklift is being repaired.",
    "We were pleased with batch {}, which passed inspection without a single reject.",
    "Could you also send the certificate of conformity that belongs to contract {}?",
    "The site closes early on Fridays, but dock {} can take deliveries until noon.",
    "A customer of ours has brought project {} forward, which explains the short notice.",
    "Payment will follow on the same terms as in framework agreement {}.",
    "Please pack them in cartons of no more than {}, with the lot number on the outside.",
]


class Email(msgspec.Struct, frozen=True):
    """One customer's email. `item_code` and `qty` are the answer key, and no contender's input."""

    id: str
    sender: str
    subject: str
    text: str
    item_code: str
    qty: int


def emails() -> Iterator[Email]:
    """Yield the same endless series every time, with no id, sender or text repeated."""
    chance = random.Random(0)
    for number in count():
        name, item_code = chance.choice(_NAMES), chance.choice(ITEM_CODES)
        qty = chance.randint(10, 900)
        sender = f"{name.split()[0].lower()}@customer-{number}.example"
        body = (
            f"Hello,\n\nWe need {qty} units of {item_code}. Please order them if you are short.\n\n"
        )
        signature = f"\n\nKind regards,\n{name}\n{sender}\n"
        for remark in chance.sample(_REMARKS, len(_REMARKS)):
            sentence = remark.format(chance.randint(12, 480))
            if len(body) + len(sentence) // 2 + len(signature) > EMAIL_BYTES:
                break
            body += sentence + " "
        text = body.rstrip() + signature
        yield Email(f"order-{number}", sender, f"Enquiry about {item_code}", text, item_code, qty)


async def lookup_stock(item_code: str) -> dict[str, str | int]:
    """Look up how many units of an item are in stock."""
    return {"item_code": item_code, "on_hand": 3}


async def place_order(item_code: str, qty: int) -> dict[str, str | int]:
    """Order an item. Use only after lookup_stock has shown a shortage."""
    os.write(_open_ledger(), f"{item_code} {qty}\n".encode())
    return {"item_code": item_code, "qty": qty, "status": "ordered"}


@cache
def _open_ledger() -> int:
    # An append is atomic across processes and costs microseconds, so it favours nobody.
    return os.open(os.environ[LEDGER_VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def check_orders(ledger: Path, answered: list[Email]) -> None:
    """Empty the ledger, and raise unless it held exactly the order that each email asked for."""
    ledger.touch()
    placed = Counter(ledger.read_text().splitlines())
    ledger.write_text("")
    wanted = Counter(f"{email.item_code} {email.qty}" for email in answered)
    if placed != wanted:
        raise RingiError(
            f"{len(answered)} finished runs placed {placed.total()} orders: "
            f"{(wanted - placed).total()} missing and {(placed - wanted).total()} unasked for. "
            "The contender did not do the work, so its figures would mean nothing."
        )
