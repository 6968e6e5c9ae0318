"""An agent whose orders can be counted, held up and made to fail."""

import asyncio

from ringi import Agent, tool
from ringi.core.messages import ApprovalEvent
from ringi.testing import tool_call
from tests.world import World, agent_with

ORDER = tool_call("place_order", qty=40)


class Desk:
    def __init__(self, world: World, **options: object) -> None:
        self.orders: list[int] = []
        self.ordering = asyncio.Event()
        self.supplier_answers = asyncio.Event()
        self.supplier_answers.set()
        self.line_drops = False
        self._world = world

        @tool(effect="read")
        async def lookup_stock(code: str) -> int:
            return 12

        @tool(effect="write", timeout=120)
        async def place_order(qty: int) -> str:
            self.orders.append(qty)
            self.ordering.set()
            await self.supplier_answers.wait()
            if self.line_drops:
                raise ConnectionError("reset")
            return "PO-1"

        self.agent: Agent = agent_with(lookup_stock, place_order, **options)

    async def approved_order(self, **email: object) -> ApprovalEvent:
        request = await self._world.request(await self._world.send(**email))
        await self._world.approve(request)
        return request
