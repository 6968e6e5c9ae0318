"""Setting aside, whole, a record that cannot be used."""

from aiokafka import ConsumerRecord
from aiokafka.errors import KafkaError, UnknownTopicOrPartitionError
from msgspec.structs import replace

from ringi.core.announce import when
from ringi.core.messages import DeadLetter
from ringi.runtime.backend import Backend
from ringi.runtime.kafka.producer import TOO_LARGE, record_of
from ringi.runtime.kafka.records import place_of, time_of
from ringi.runtime.telemetry import metrics
from ringi.runtime.telemetry.logs import log

MAX_PARKED = 2**19
"""Bytes. Kafka's default limit for a topic is twice this."""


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
        await backend.outbox.park(batch, [whole])
        backend.outbox.publish(batch, [whole])
    metrics.DEAD_LETTERS.labels(reason).inc()
    log.warning("dead letter", reason=reason, topic=record.topic, id=letter.id)
