"""Open connections to Kafka and Redis, and everything built on them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ringi.runtime.controls import Controls
from ringi.runtime.kafka.producer import Producer, open_producer
from ringi.runtime.outbox import Outbox
from ringi.runtime.prompts import Prompts
from ringi.runtime.runs import Runs
from ringi.runtime.settings import Settings
from ringi.runtime.store import Store, open_store


class Backend:
    def __init__(self, settings: Settings, store: Store, producer: Producer) -> None:
        self.settings = settings
        self.store = store
        self.redis = store.redis
        self.producer = producer
        self.outbox = Outbox(store, producer)
        self.runs = Runs(settings, store, self.outbox)
        self.prompts = Prompts(store)
        self.controls = Controls(store)


@asynccontextmanager
async def open_backend(settings: Settings, *, patience: float | None = 5) -> AsyncIterator[Backend]:
    """A command gives up on Redis after `patience` seconds. A service passes None, and waits."""
    async with (
        open_store(settings, patience=patience) as store,
        open_producer(settings) as producer,
    ):
        backend = Backend(settings, store, producer)
        try:
            yield backend
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(3):
                    await backend.outbox.flush()
