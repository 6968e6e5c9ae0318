"""What waits in Kafka. The broker is asked, so the answer holds while a service is down."""

import asyncio

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from ringi.core.base import Value
from ringi.core.messages import Topic
from ringi.runtime.dead_letters import time_of
from ringi.runtime.kafka import WAKE_UPS, connected
from ringi.runtime.settings import Settings
from ringi.runtime.store import clock

CONSUMED: tuple[Topic, ...] = ("emails", "decisions", *WAKE_UPS)

Spans = dict[TopicPartition, range]


class Lag(Value, frozen=True):
    records: dict[Topic, int]
    """A topic is left out if it is missing, or if it or its group is hidden from this user."""
    intake_age: float | None
    """Seconds that the oldest waiting email has waited. None if this user may not read emails."""


async def measure_lag(settings: Settings) -> Lag:
    # The least that can be fetched: only the first record of each partition is wanted.
    options = {"enable_auto_commit": False, "max_partition_fetch_bytes": 1, "fetch_max_wait_ms": 20}
    async with (
        connected(settings, AIOKafkaAdminClient) as admin,
        connected(settings, AIOKafkaConsumer, **options) as consumer,
    ):
        found = await asyncio.gather(*(_waiting(settings, admin, consumer, t) for t in CONSUMED))
        waiting = {t: spans for t, spans in zip(CONSUMED, found, strict=True) if spans is not None}
        return Lag(
            {topic: sum(map(len, spans.values())) for topic, spans in waiting.items()},
            await _age(consumer, waiting["emails"]) if "emails" in waiting else None,
        )


async def _waiting(
    settings: Settings, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer, name: Topic
) -> Spans | None:
    """The offsets that a topic's group has yet to commit."""
    topic = settings.topic(name)
    partitions = [TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic) or ()]
    if not partitions:
        return None
    try:
        committed = await admin.list_consumer_group_offsets(settings.group(name))
    except KafkaError as error:
        if not error.retriable:
            return None
        # A broker that has never had a consumer has no coordinator yet. Any other should answer.
        if "__consumer_offsets" in await admin.list_topics():
            raise
        committed = {}
    firsts = await consumer.beginning_offsets(partitions)
    ends = await consumer.end_offsets(partitions)
    starts = ends if name == "emails" and settings.shadow_of else firsts
    starts = starts | {p: max(at.offset, firsts[p]) for p, at in committed.items() if p in firsts}
    return {p: range(starts[p], ends[p]) for p in partitions if starts[p] < ends[p]}


async def _age(consumer: AIOKafkaConsumer, waiting: Spans) -> float | None:
    oldest = now = clock()
    if waiting:
        consumer.assign(list(waiting))
    for partition, span in waiting.items():
        consumer.seek(partition, span.start)
    try:
        for partition, span in waiting.items():
            # A transaction's marker takes an offset and is no record, so there may be none.
            while await consumer.position(partition) < span.stop:
                if fetched := await consumer.getmany(partition, timeout_ms=100, max_records=1):
                    oldest = min(oldest, time_of(fetched[partition][0]))
                    break
            consumer.pause(partition)
    except KafkaError:
        return None
    return round(now - oldest, 3)
