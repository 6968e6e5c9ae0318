"""Publishing what has been committed.

Nothing here needs to succeed. A batch of events stays in Redis until it is struck off, and a run
that nobody wakes has a deadline, so the sweeper sends again whatever is dropped.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from ringi.core.run import Service
from ringi.runtime.clock import clock
from ringi.runtime.kafka.producer import Failure, Producer, Record
from ringi.runtime.kafka.topics import WAKE_UP_TOPIC
from ringi.runtime.store import RESEND_SECONDS, Store
from ringi.runtime.telemetry import metrics
from ringi.runtime.telemetry.logs import log

_STRIKE_OFF_SECONDS = 0.2

pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Record]).decode


class Outbox:
    def __init__(self, store: Store, producer: Producer) -> None:
        self._store = store
        self._redis = store.redis
        self._producer = producer
        self._records: list[Record] = []
        self._batches: dict[str, Sequence[Record]] = {}
        self._pending: set[str] = set()
        self._published: list[str] = []
        self._sender: asyncio.Task[None] | None = None
        self._striker: asyncio.Task[None] | None = None

    def publish(self, batch: str, records: Sequence[Record]) -> None:
        if batch not in self._pending:
            self._pending.add(batch)
            self._batches[batch] = records
            self._queue(records)

    def wake(self, service: Service, run_id: str) -> None:
        self._queue([Record(WAKE_UP_TOPIC[service], run_id.encode(), run_id.encode())])

    async def resend(self, batch: str) -> None:
        """Publish a batch from Redis. If it has been published, only its deadline is left."""
        # Durable, because its worker may have died before Redis had confirmed the commit.
        key = self._store.key(batch, "outbox")
        if packed := await self._redis.call("HGET", key, batch, durable=True):
            self.publish(batch, _unpack(packed))
        else:
            await self._store.drop_deadline(batch)

    async def park(self, batch: str, records: Sequence[Record]) -> None:
        """Leave records for the sweeper to publish. The name starts with a shard, and has a `/`."""
        keys = self._store.key(batch, "outbox"), self._store.key(batch, "deadlines")
        due = clock() + RESEND_SECONDS
        await self._redis.script("park", keys, batch, pack(records), due, durable=True)

    async def flush(self) -> None:
        while task := self._sender or self._striker:
            await task

    def _queue(self, records: Sequence[Record]) -> None:
        self._records += records
        self._sender = self._sender or asyncio.create_task(self._send())

    async def _send(self) -> None:
        try:
            while self._records:
                records, self._records = self._records, []
                batches, self._batches = self._batches, {}
                if failures := await self._producer.try_to_send(records):
                    await self._keep_unsent(batches, failures)
                self._published += batches
                if self._published and not self._striker:
                    self._striker = asyncio.create_task(self._strike_off())
                # Longer than a pipeline, since the broker and each consumer pay for a request too.
                if wait := self._redis.linger():
                    await asyncio.sleep(3 * wait)
        finally:
            self._sender = None

    async def _keep_unsent(
        self, batches: dict[str, Sequence[Record]], failures: list[Failure]
    ) -> None:
        """Take the batches that failed out of `batches`, and leave them to the sweeper."""
        for topic, error in {(record.topic, type(error).__name__) for record, error in failures}:
            metrics.PUBLISH_FAILURES.labels(topic).inc()
            log.warning("publishing failed, and will be retried", topic=topic, error=error)
        failed, parked = {id(record) for record, _ in failures}, []
        for batch, records in list(batches.items()):
            if left := [record for record in records if id(record) in failed]:
                del batches[batch]
                self._pending.discard(batch)
                # Or an event that is refused for days would bring its outcome along on every try.
                if len(left) < len(records):
                    parked.append(self.park(batch, left))
        await asyncio.gather(*parked, return_exceptions=True)

    async def _strike_off(self) -> None:
        try:
            while self._published:
                # Nobody waits for this, so it may as well gather company.
                await asyncio.sleep(_STRIKE_OFF_SECONDS)
                published, self._published = self._published, []
                self._pending.difference_update(published)
                await self._delete(published)
        finally:
            self._striker = None

    async def _delete(self, batches: Iterable[str]) -> None:
        by_shard: dict[str, list[str]] = defaultdict(list)
        for batch in batches:
            by_shard[batch[0]].append(batch)
        await asyncio.gather(
            *(
                self._redis.call(command, self._store.key(shard, name), *done)
                for shard, done in by_shard.items()
                for command, name in (("HDEL", "outbox"), ("ZREM", "deadlines"))
            )
        )
