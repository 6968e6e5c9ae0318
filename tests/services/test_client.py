"""The Python client, as a long-lived reader uses it."""

from msgspec.structs import replace

from ringi import client
from ringi.runtime.kafka.producer import record_of
from tests.world import World, agent_with


async def test_a_reader_drops_repeats_and_remembers_only_so_many(world: World, monkeypatch) -> None:
    world.model.will_reply("Hello.")
    replica = await world.serve(agent_with())
    outcome = await world.outcome(await world.send())
    await replica.stop()
    monkeypatch.setattr(client, "IDS_REMEMBERED", 2)

    async with world.client.events("outcomes") as outcomes:
        records = [record_of(replace(outcome, id=name), "key") for name in "aabaca"]
        await world.backend.producer.send(records)

        assert [(await anext(outcomes)).id for _ in range(4)] == list("abca")
