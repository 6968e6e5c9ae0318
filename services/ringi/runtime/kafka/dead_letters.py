"""Records that cannot be used: where they were, and setting them aside whole."""

from aiokafka import ConsumerRecord
from aiokafka.errors import KafkaError, UnknownTopicOrPartitionError
from msgspec.structs import replace

from ringi.core.announce import when
from ringi.core.identity import digest
from ringi.core.messages import DeadLetter
from ringi.runtime.backend import Backend
from ringi.runtime.kafka.producer import TOO_LARGE, record_of
from ringi.runtime.outbox import pack
from ringi.runtime.store import clock
from ringi.runtime.telemetry import metrics
from ringi.runtime.telemetry.logs import log

MAX_PARKED = 2**19
"""Bytes. Kafka's default limit for a topic is twice this."""
FIRST_SENT = "ringi-first-sent"
"""On a redriven record: the first one's timestamp. Kafka would expire a record that bore it."""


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
    return at if 0 < at < now + 86400 else now


async def dead_letter(
    backend: Backend, agent: str, record: ConsumerRecord, reason: str, cause: str
) -> None:
    letter = DeadLetter(
        id=place_of(record),
        time=when(time_of(record)),
        agent=agent,
        reason=reason,
        cause=cause,
        source_topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        key=record.key,
        headers=list(record.headers),
        value=record.value,
    )
    whole = record_of(letter, letter.id)
    try:
        await backend.producer.send([whole])
    except KafkaError as error:
        # During an outage there is no next record to get on with, so this one is simply read again.
        if error.retriable and not isinstance(error, UnknownTopicOrPartitionError):
            raise
        if isinstance(error, TOO_LARGE) or len(whole.value) > MAX_PARKED:
            whole = record_of(replace(letter, key=None, headers=[], value=None), letter.id)
        # It waits in Redis until the topic will take it, and the emails behind it carry on.
        batch = f"{letter.id}/dead"
        await backend.store.park(batch, pack([whole]))
        backend.outbox.publish(batch, [whole])
    metrics.DEAD_LETTERS.labels(reason).inc()
    log.warning("dead letter", reason=reason, topic=record.topic, id=letter.id)
