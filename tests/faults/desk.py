"""An order desk to break: its order system, its model, and the promises that it must keep.

Orders are counted in the order system's own file, never in Ringi's state.
"""

import asyncio
import json
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from ringi import Agent, Call, tool
from ringi.client import Decision
from ringi.core.messages import Outcome
from ringi.runtime.kafka.clients import open_reader
from ringi.testing import Conversation, tool_call
from tests.world import Replica, World, agent_with, eventually, open_world

PLAIN, KEYED = TOOLS = "order", "keyed_order"
"""The order system takes every plain order, and one keyed order for each idempotency key."""


class Orders:
    """The order system. Any process may call it."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "orders.jsonl"
        self._file.touch()
        self.before: Callable[[str], Awaitable[Any]] = self._nothing
        self.after: Callable[[str], Awaitable[Any]] = self._nothing

    async def place(self, ref: str, key: str | None = None) -> str:
        await self.before(ref)
        with self._file.open("a") as file:
            file.write(json.dumps([ref, key]) + "\n")
        await self.after(ref)
        return f"Ordered {ref}."

    @property
    def calls(self) -> list[tuple[str, str | None]]:
        return [tuple(json.loads(line)) for line in self._file.read_text().splitlines()]

    @property
    def placed(self) -> Counter[str]:
        plain = [ref for ref, key in self.calls if not key]
        return Counter(plain + [ref for ref, key in set(self.calls) if key])

    def agent(self, **options: Any) -> Agent:
        """Takes the options of `@tool`, for both ways of ordering."""
        options = {"timeout": 120} | options

        @tool(effect="read")
        async def lookup(ref: str) -> int:
            return 0

        @tool(**options)
        async def order(ref: str) -> str:
            return await self.place(ref)

        @tool(idempotent=True, **options)
        async def keyed_order(ref: str, call: Call) -> str:
            return await self.place(ref, call.idempotency_key)

        return agent_with(lookup, order, keyed_order)

    async def _nothing(self, ref: str) -> None:
        pass


def clerk(seen: Conversation) -> Any:
    """Looks up, orders and answers. Like a real model, it orders again if told that it failed."""
    name, ref = re.search(r"Please (\w+) (\S+) today", seen.user_texts[0]).groups()
    if not seen.calls:
        return tool_call("lookup", ref=ref)
    if len(seen.calls) == 1 or seen.calls[-1].is_error:
        return tool_call(name, ref=ref)
    return "It is on its way."


class Desk:
    def __init__(self, world: World) -> None:
        self.world = world
        self.orders = Orders(world.folder)
        self.agent = self.orders.agent()
        self.refs: dict[str, str] = {}
        """What each run was asked to order."""
        self.approving = True
        world.model.replies_with(clerk)

    def email(self, ref: str, name: str = PLAIN) -> dict[str, Any]:
        return {"id": ref, "from": f"{ref}@customer.example", "text": f"Please {name} {ref} today."}

    async def ask(self, ref: str, name: str = PLAIN) -> str:
        [run] = await self.post([self.email(ref, name)])
        return run

    async def ask_many(self, count: int) -> list[str]:
        """Half with each tool."""
        numbers = range(len(self.refs), len(self.refs) + count)
        return await self.post(self.email(f"r{n}", TOOLS[n % 2]) for n in numbers)

    async def post(self, emails: Iterable[dict[str, Any]]) -> list[str]:
        letters = [self.world.client.prepare(email) for email in emails]
        self.refs |= {letter.run_id: letter.email.id for letter in letters}
        await self.world.client.post(letters)
        return [letter.run_id for letter in letters]

    async def until_ordered(self, count: int) -> None:
        async def enough() -> bool:
            return len(self.orders.calls) >= count

        await eventually(enough, f"Order number {count}")

    async def kept_its_promises(self) -> dict[str, Outcome]:
        """Wait for every outcome, check it against the order system, and return them by ref."""
        world = self.world
        await world.event("outcomes", len(self.refs))
        versions = defaultdict(set)
        for value in await published(world, "outcomes"):
            versions[json.loads(value)["run_id"]].add(value)
        assert {run: len(found) for run, found in versions.items()} == dict.fromkeys(self.refs, 1)

        outcomes = {self.refs[outcome.run_id]: outcome for outcome in world.seen["outcomes"]}
        placed = self.orders.placed
        for ref, outcome in outcomes.items():
            match [effect.status for effect in outcome.effects]:
                case ["succeeded"]:
                    assert placed[ref] == 1, outcome
                case ["unknown"]:
                    assert (outcome.status, outcome.reason) == ("handed_off", "outcome_unknown")
                    assert placed[ref] <= 1, outcome
                case others:
                    assert (others, placed[ref], outcome.status) == ([], 0, "handed_off"), outcome
        return outcomes

    async def all_were_drafted(self) -> None:
        outcomes = await self.kept_its_promises()
        assert Counter(o.reason for o in outcomes.values()) == {None: len(self.refs)}

    async def none_was_given_up(self) -> None:
        """After a fault, only a plain order that was in flight may need a person."""
        for outcome in (await self.kept_its_promises()).values():
            found = outcome.reason, [effect.tool for effect in outcome.effects]
            assert outcome.status == "drafted" or found == ("outcome_unknown", [PLAIN]), outcome

    async def _approve_everything(self) -> None:
        world, done = self.world, 0
        while True:
            await asyncio.sleep(0.05)
            new = world.seen["approvals"][done:] if self.approving else []
            decisions = [
                Decision(approval_id=event.approval_id, decision="approve", by="mika")
                for event in new
                if event.type == "requested"
            ]
            # Kafka may be the thing that the test has just broken.
            [failed] = await asyncio.gather(world.client.submit(*decisions), return_exceptions=True)
            done += 0 if failed else len(new)


@asynccontextmanager
async def open_desk(env: dict[str, str], folder: Path) -> AsyncIterator[Desk]:
    async with open_world(env, folder) as world:
        desk = Desk(world)
        approver = asyncio.create_task(desk._approve_everything())
        try:
            yield desk
        finally:
            approver.cancel()


async def published(world: World, topic: Any) -> list[bytes]:
    """Every record now in a topic, repeats included."""
    async with open_reader(world.settings(), topic, from_start=True) as reader:
        values = []
        for partition, end in (await reader.end_offsets(list(reader.assignment()))).items():
            while await reader.position(partition) < end:
                fetched = await reader.getmany(partition, timeout_ms=1000)
                values += [record.value for record in fetched.get(partition, [])]
        return values


async def readiness(replica: Replica, words: str) -> int:
    """Wait until /readyz says these words, and return its status."""

    async def says_so() -> int | None:
        status, text = await replica.get("/readyz")
        return status if words in text else None

    return await eventually(says_so, f"Readiness saying {words!r}")
