"""The outside party: it sends emails, answers requests for approval, and notes what has ended."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from ringi.drill import workload
from ringi.drill.evidence import Message
from ringi.drill.topics import Topics
from ringi.drill.waiting import until


class Driver:
    def __init__(self, topics: Topics, seed: int, secret: str) -> None:
        self.ended: set[str] = set()
        """For pacing the drill. The verdict comes from reading the topics afresh."""
        self._topics = topics
        self._seed = seed
        self._secret = secret
        self._sent: set[str] = set()

    @property
    def idle(self) -> bool:
        return self._sent <= self.ended

    async def send(self, emails: Sequence[Message], over_seconds: float) -> None:
        """They have no key, so two copies of one email land on any two partitions."""
        start = time.monotonic()
        self._sent.update(msgspec.json.decode(email.value)["id"] for email in emails)
        async with asyncio.TaskGroup() as group:
            for place, email in enumerate(emails):
                await asyncio.sleep(start + over_seconds * place / len(emails) - time.monotonic())
                group.create_task(self._topics.send("emails", email))

    async def listen(self) -> None:
        """Until cancelled. A request that is delivered twice is answered twice."""
        async with (
            asyncio.TaskGroup() as group,
            aclosing(self._topics.follow("approvals", "outcomes")) as messages,
        ):
            async for topic, message in messages:
                event = msgspec.json.decode(message.value)
                if topic == "outcomes":
                    self.ended.add(event["email_id"])
                elif event["type"] == "requested":
                    group.create_task(self._decide(event))

    async def wait_for_outcomes(self, patience: float) -> None:
        """Until every email has ended, or none has for `patience` seconds."""
        while not self.idle and await self._another_outcome(patience):
            pass

    async def _another_outcome(self, patience: float) -> bool:
        before = len(self.ended)
        return await until(lambda: len(self.ended) > before, patience)

    async def _decide(self, request: dict[str, Any]) -> None:
        # One key, and so one partition: the audit can then tell which decision came first.
        for decision in workload.decisions(self._seed, request, self._secret):
            await self._topics.send("decisions", decision, request["approval_id"])
