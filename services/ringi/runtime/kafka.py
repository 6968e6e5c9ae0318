"""Connecting to Kafka, creating Ringi's topics, and sending in batches."""

import asyncio
import ssl
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Any, NamedTuple, get_args

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    KafkaError,
    KafkaTimeoutError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)

from ringi.core.messages import Outgoing, Topic
from ringi.errors import RingiError, Unreachable
from ringi.runtime.logs import log
from ringi.runtime.settings import DAY, Settings

MAX_RECORD = 64 * 2**20
"""Room for a 25 MB email in base64, inside a dead letter in base64."""

WAKE_UPS: tuple[Topic, ...] = ("turns", "tool-calls", "confirmations")

TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)

_encode = msgspec.json.Encoder().encode


class Record(NamedTuple):
    topic: Topic
    key: bytes | None
    value: bytes
    headers: Sequence[tuple[str, bytes]] = ()
    timestamp_ms: int | None = None


Failure = tuple[Record, BaseException]


def record_of(message: Outgoing, key: str, trace: str | None = None) -> Record:
    """A public message with its CloudEvents binary-mode headers."""
    headers = (
        ("content-type", b"application/json"),
        ("ce_specversion", b"1.0"),
        ("ce_type", message.ce_type.encode()),
        ("ce_source", b"ringi"),
        ("ce_id", message.id.encode()),
        *([("traceparent", trace.encode())] if trace else ()),
    )
    return Record(message.topic, key.encode(), _encode(message), headers)


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.kafka_tls or settings.kafka_ca_file or settings.kafka_cert_file):
        return None
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
        if settings.kafka_cert_file:
            context.load_cert_chain(settings.kafka_cert_file)
    except ssl.SSLError as error:
        raise RingiError(f"A RINGI_KAFKA_…_FILE is not usable PEM: {error}") from None
    return context


def client_options(settings: Settings) -> dict[str, Any]:
    """What any aiokafka client needs in order to connect."""
    context = tls_context(settings)
    protocol = "SSL" if context else "PLAINTEXT"
    options: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in settings.kafka.split(",")],
        "client_id": "ringi",
        "request_timeout_ms": 10_000,
        "security_protocol": protocol,
        "ssl_context": context,
    }
    if settings.kafka_username:
        password = settings.kafka_password
        options |= {
            "security_protocol": f"SASL_{protocol}",
            "sasl_mechanism": settings.kafka_sasl_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": password.get_secret_value() if password else "",
        }
    return options


@asynccontextmanager
async def connected(settings: Settings, kind: type, **options: Any) -> AsyncIterator[Any]:
    """An aiokafka producer, consumer or admin client, or an error that says what to check."""
    client = None
    try:
        try:
            client = kind(**client_options(settings) | options)
            await client.start()
        except (KafkaError, OSError, ValueError) as error:
            raise Unreachable(
                f"Cannot reach Kafka at {settings.kafka} ({type(error).__name__}). Check that it "
                "is running, and RINGI_KAFKA with its TLS and SASL settings."
            ) from None
        yield client
    finally:
        # Stopping waits for the broker, which may be the very thing that is gone.
        with suppress(TimeoutError):
            async with asyncio.timeout(3):
                if client:
                    await (client.close() if kind is AIOKafkaAdminClient else client.stop())


async def create_topics(settings: Settings, needed: Sequence[Topic] = ()) -> None:
    """Create whichever topics are missing. Only a failure to create a `needed` one is an error."""
    async with connected(settings, AIOKafkaAdminClient) as admin:
        existing = set(await admin.list_topics())
        names = {settings.topic(name): name for name in get_args(Topic)}
        if settings.shadow_of:
            _check_shadow(settings, existing)
        if not (missing := names.keys() - existing):
            return
        replicas = min(3, len((await admin.describe_cluster())["brokers"]))
        topics = []
        for topic in missing:
            config = {"max.message.bytes": MAX_RECORD, "min.insync.replicas": max(1, replicas - 1)}
            if names[topic] in WAKE_UPS:
                config["retention.ms"] = DAY * 1000
            configs = {name: str(value) for name, value in config.items()}
            topics.append(NewTopic(topic, settings.partitions, replicas, topic_configs=configs))
        for topic, code, *_ in (await admin.create_topics(topics)).topic_errors:
            if code in (0, TopicAlreadyExistsError.errno):
                # The controller answers before the brokers have heard of the topic.
                await admin._client._wait_on_metadata(topic)
            elif names[topic] in needed:
                raise RingiError(
                    f"The topic {topic} is missing or hidden from this user, and creating it "
                    f"failed ({for_code(code).__name__}). Create it, or allow this user to."
                )


def _check_shadow(settings: Settings, existing: set[str]) -> None:
    if (emails := settings.topic("emails")) not in existing:
        raise RingiError(
            f"The topic {emails} is missing or hidden from this user, and a shadow never creates "
            "it. Set RINGI_SHADOW_OF to production's prefix."
        )
    if f"{settings.topic_prefix}.emails" in existing:
        raise RingiError(
            f"The prefix {settings.topic_prefix} belongs to an agent with its own emails topic. "
            "Give the shadow a new RINGI_TOPIC_PREFIX."
        )


@asynccontextmanager
async def open_reader(
    settings: Settings, *topics: Topic, from_start: bool = False
) -> AsyncIterator[AIOKafkaConsumer]:
    """A consumer outside any group. It misses nothing that is published once this has returned."""
    async with connected(settings, AIOKafkaConsumer, enable_auto_commit=False) as consumer:
        partitions = []
        for topic in map(settings.topic, topics):
            try:
                # It waits, since a topic that another process has just made may be news here.
                numbers = await consumer._client._wait_on_metadata(topic)
            except (UnknownTopicOrPartitionError, TopicAuthorizationFailedError):
                raise RingiError(
                    f"The topic {topic} is missing, or hidden from this user."
                ) from None
            partitions += [TopicPartition(topic, number) for number in numbers]
        consumer.assign(partitions)
        find = consumer.beginning_offsets if from_start else consumer.end_offsets
        for partition, offset in (await find(partitions)).items():
            consumer.seek(partition, offset)
        yield consumer


class Producer:
    _client: AIOKafkaProducer

    def __init__(self, settings: Settings) -> None:
        self.problem: str | None = None
        self._settings = settings
        self._opened = AsyncExitStack()
        self._next: dict[Topic, tuple[list[Record], asyncio.Task[list[Failure]]]] = {}
        self._in_flight: dict[Topic, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def connect(self) -> None:
        """Start a client, in place of any earlier one."""
        # Not idempotent: that kind never recovers from a failed batch, and consumers dedupe anyway.
        options = {"acks": "all", "max_batch_size": 2**19, "max_request_size": MAX_RECORD}
        opened = AsyncExitStack()
        client = connected(self._settings, AIOKafkaProducer, **options)
        self._client = await opened.enter_async_context(client)
        earlier, self._opened = self._opened, opened
        await earlier.aclose()

    async def aclose(self) -> None:
        await self._opened.aclose()

    async def send(self, records: Sequence[Record]) -> None:
        """Return once every record is on all in-sync replicas. Raises KafkaError otherwise."""
        for _, error in await self.try_to_send(records):
            raise error

    async def try_to_send(self, records: Sequence[Record]) -> list[Failure]:
        """Send what the brokers will take, and return the rest. No record holds up another."""
        by_topic: dict[Topic, list[Record]] = defaultdict(list)
        for record in records:
            by_topic[record.topic].append(record)
        sends = [self._join_next_send(*item) for item in by_topic.items()]
        failures = [failure for send in sends for failure in await asyncio.shield(send)]
        own = set(map(id, records)) if failures else ()
        return [failure for failure in failures if id(failure[0]) in own]

    def _join_next_send(self, topic: Topic, records: list[Record]) -> asyncio.Task[list[Failure]]:
        """A topic has one send in flight, and whoever comes meanwhile shares the next."""
        if topic == "emails" and self._settings.shadow_of:
            raise RingiError("A shadow only reads production's emails. Unset RINGI_SHADOW_OF.")
        if topic not in self._next:
            self._next[topic] = [], asyncio.create_task(self._send_next(topic))
        waiting, send = self._next[topic]
        waiting += records
        return send

    async def _send_next(self, topic: Topic) -> list[Failure]:
        async with self._in_flight[topic]:
            return await self._send_to(topic, self._next.pop(topic)[0])

    async def _send_to(self, topic: Topic, records: list[Record]) -> list[Failure]:
        try:
            # A client that was replaced, or whose sender has died, would never answer.
            async with asyncio.timeout(60 + sum(len(r.value) for r in records) / 1e6):
                batches = await self._send_batches(self._settings.topic(topic), records)
        except (KafkaError, TimeoutError) as error:
            batches = [(records, error if isinstance(error, KafkaError) else KafkaTimeoutError())]
        failures: list[Failure] = []
        for batch, outcome in batches:
            if isinstance(outcome, TOO_LARGE) and len(batch) > 1:
                for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                    failures += await self._send_to(topic, half)
            elif isinstance(outcome, BaseException):
                failures += [(record, outcome) for record in batch]
        return failures

    async def _send_batches(
        self, topic: str, records: list[Record]
    ) -> list[tuple[list[Record], object]]:
        client, groups = self._client, defaultdict(list)
        partitions = len(await client.partitions_for(topic))
        refused: list[tuple[list[Record], object]] = []
        for record in records:
            if len(record.value) > MAX_RECORD:
                # A broker hangs up on a request that is far too large, which looks like an outage.
                refused.append(([record], MessageSizeTooLargeError()))
            else:
                # CRC-32 of the key, as kcat and librdkafka do it.
                groups[zlib.crc32(record.key or record.value) % partitions].append(record)

        batches, sent = [], []
        for partition, group in groups.items():
            while group:
                batch = client.create_batch()
                for _, key, value, headers, at in group:
                    if not batch.append(key=key, value=value, timestamp=at, headers=[*headers]):
                        break
                batches.append(group[: batch.record_count()])
                del group[: batch.record_count()]
                sent.append(await client.send_batch(batch, topic, partition=partition))
        outcomes = await asyncio.gather(*sent, return_exceptions=True)
        return [*refused, *zip(batches, outcomes, strict=True)]

    async def watch(self) -> None:
        """Keep `problem` current, for readiness, and replace a client that has lost its way."""
        while True:
            await asyncio.sleep(2)
            if await self._is_working():
                self._report(None)
            else:
                self._report(f"Cannot reach Kafka at {self._settings.kafka}.")
                # A client asks the bootstrap servers only once, and the brokers may have moved.
                with suppress(RingiError):
                    await self.connect()

    async def _is_working(self) -> bool:
        if self._client._sender.sender_task.done():
            return False
        # A client that has sent nothing yet would ask about every topic in the cluster.
        self._client.client.add_topic(self._settings.topic("steps"))
        try:
            async with asyncio.timeout(5):
                return bool(await self._client.client.force_metadata_update())
        except (KafkaError, TimeoutError):
            return False

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning("kafka is unavailable" if problem else "kafka is back")
        self.problem = problem


@asynccontextmanager
async def open_producer(settings: Settings) -> AsyncIterator[Producer]:
    async with aclosing(Producer(settings)) as producer:
        await producer.connect()
        yield producer
