"""What a consumed record says of itself: its headers, its place, its time and its trace."""

import re

from aiokafka import ConsumerRecord

from ringi.core.identity import digest
from ringi.runtime.clock import DAY, clock

FIRST_SENT = "ringi-first-sent"
"""On a redriven record: the first one's timestamp. Kafka would expire a record that bore it."""
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def header(record: ConsumerRecord, name: str) -> str | None:
    for key, value in record.headers:
        if key.lower() == name and value:
            return str(value.decode(errors="replace"))
    return None


def place_of(record: ConsumerRecord) -> str:
    """The time is part of it, since offsets start over when a topic is made again."""
    return digest(f"{record.topic}/{record.partition}/{record.offset}/{record.timestamp}")


def time_of(record: ConsumerRecord) -> float:
    """When a record was written. One with no believable time counts as new."""
    now, first = clock(), header(record, FIRST_SENT)
    at: float = (int(first[:16]) if first and first.isdecimal() else record.timestamp) / 1000
    return at if 0 < at < now + DAY else now


def traceparent_of(record: ConsumerRecord) -> str | None:
    given = header(record, "traceparent")
    return given if given and _TRACEPARENT.fullmatch(given) else None
