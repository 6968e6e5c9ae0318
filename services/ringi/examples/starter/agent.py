"""A refund desk. Replace the tools with your own systems, and the instructions with your job."""

from pydantic import BaseModel, PositiveInt

from ringi import Agent, Call, NotPerformed, tool


class Order(BaseModel):
    order_id: str
    customer: str
    status: str
    paid_usd: int


ORDERS = [Order(order_id="A-17", customer="kim@customer.example", status="lost", paid_usd=40)]
REFUNDS: dict[str, int] = {}


@tool(effect="read")
async def lookup_order(order_id: str, call: Call) -> Order:
    """Use to find the status of an order, and what was paid for it."""
    for order in ORDERS:
        if (order.order_id, order.customer) == (order_id, call.email.sender):
            return order
    raise NotPerformed(f"This customer has no order {order_id}.")


# A write waits for a person's approval. It is retried only because the key makes that safe.
@tool(effect="write", idempotent=True, subject="order_id")
async def refund(order_id: str, usd: PositiveInt, call: Call) -> str:
    """Use only after lookup_order has shown that the order was lost."""
    REFUNDS[call.idempotency_key] = usd
    return f"Refunded ${usd} for {order_id}."


agent = Agent(
    name="refund-desk",
    model="anthropic:claude-sonnet-5-6",
    instructions=(
        "You answer questions about one order. Look it up, refund it in full if it was lost, "
        "and reply briefly in the customer's language. Hand off anything else."
    ),
    tools=[lookup_order, refund],
)
