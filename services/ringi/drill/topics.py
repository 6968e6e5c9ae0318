"""The public topics, through a plain Kafka client that shares no code with the services."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from ringi.drill.evidence import Message

PREFIX = "drill"
PARTITIONS = 6
_SIGNATURE = "ringi-signature"
_SILENCE_MS = 3000


class Topics:
    def __init__(self, address: str, producer: AIOKafkaProducer) -> None:
        self._address = address
        self._producer = producer

    async def send(self, topic: str, message: Message, key: str | None = None) -> None:
        """Keep trying until Kafka has it. A repeat is just one more duplicate."""
        headers = [(_SIGNATURE, message.signature)] if message.signature else []
        while True:
            try:
                await self._producer.send_and_wait(
                    f"{PREFIX}.{topic}", message.value, key and key.encode(), headers=headers
                )
                return
            except KafkaError:
                await asyncio.sleep(0.5)

    async def follow(self, *topics: str) -> AsyncGenerator[tuple[str, Message]]:
        """Every message from the start, through any outage, until cancelled."""
        offsets = dict.fromkeys(_partitions(topics), 0)
        while True:
            # A consumer can go quiet for good when its broker dies, so a quiet one is replaced.
            with suppress(KafkaError):
                async with self._reading(offsets) as consumer:
                    while fetched := await consumer.getmany(timeout_ms=_SILENCE_MS):
                        for partition, records in fetched.items():
                            offsets[partition] = records[-1].offset + 1
                            for record in records:
                                yield record.topic.removeprefix(f"{PREFIX}."), _message(record)
            await asyncio.sleep(0.2)

    async def read(self, topic: str) -> list[Message]:
        """All that a topic holds now."""
        partitions, messages = _partitions([topic]), list[Message]()
        async with self._reading(dict.fromkeys(partitions, 0)) as consumer:
            for partition, end in (await consumer.end_offsets(partitions)).items():
                while await consumer.position(partition) < end:
                    for records in (await consumer.getmany(timeout_ms=1000)).values():
                        messages += map(_message, records)
        return messages

    @asynccontextmanager
    async def _reading(self, offsets: dict[TopicPartition, int]) -> AsyncIterator[AIOKafkaConsumer]:
        async with _client(AIOKafkaConsumer, self._address, enable_auto_commit=False) as consumer:
            consumer.assign(list(offsets))
            for partition, offset in offsets.items():
                consumer.seek(partition, offset)
            yield consumer


@asynccontextmanager
async def open_topics(address: str) -> AsyncIterator[Topics]:
    async with _client(AIOKafkaProducer, address, acks="all", linger_ms=10) as producer:
        yield Topics(address, producer)


@asynccontextmanager
async def _client(kind: type, address: str, **options: object) -> AsyncIterator[Any]:
    client = kind(bootstrap_servers=address, request_timeout_ms=5000, **options)
    try:
        await client.start()
        yield client
    finally:
        # Waited for, never awaited: stopping can hang on a dead broker, or raise CancelledError.
        await asyncio.wait([asyncio.create_task(client.stop())], timeout=3)


def _partitions(topics: Sequence[str]) -> list[TopicPartition]:
    return [TopicPartition(f"{PREFIX}.{topic}", n) for topic in topics for n in range(PARTITIONS)]


def _message(record: ConsumerRecord) -> Message:
    return Message(record.value, record.timestamp / 1000, dict(record.headers).get(_SIGNATURE))
