"""Kafka as it is in production: encrypted, authenticated, and fed by other people's producers."""

import json

import pytest
from aiokafka import AIOKafkaProducer

from ringi.errors import RingiError
from ringi.runtime.kafka.clients import connected
from ringi.runtime.kafka.topics import create_topics
from tests.deployments import servers
from tests.faults.desk import open_desk


@pytest.mark.long
async def test_orders_are_placed_over_tls_and_scram(stack_env, tmp_path) -> None:
    with servers.secure_kafka(tmp_path / "servers") as kafka:
        env = {
            "RINGI_KAFKA": kafka.address,
            "RINGI_KAFKA_CA_FILE": str(kafka.ca_file),
            "RINGI_KAFKA_USERNAME": "ringi",
            "RINGI_KAFKA_PASSWORD": kafka.passwords["ringi"],
        }
        async with open_desk(stack_env | env, tmp_path) as desk:
            await desk.world.serve(desk.agent)
            await desk.ask_many(10)
            await desk.all_were_drafted()

            for mistake in ({"kafka_password": "wrong"}, {"kafka_ca_file": None, "kafka_tls": 1}):
                with pytest.raises(RingiError, match="TLS and SASL settings"):
                    await create_topics(desk.world.settings(**mistake))


async def test_upstream_may_compress_with_any_codec(stack_env, tmp_path) -> None:
    async with open_desk(stack_env, tmp_path) as desk:
        settings = desk.world.settings()
        for codec in ("gzip", "snappy", "lz4", "zstd"):
            # Padded, since a producer leaves a batch as it is if compressing it would not pay.
            email = desk.email(codec) | {"subject": "again and " * 100}
            desk.refs[desk.world.client.prepare(email).run_id] = codec
            async with connected(settings, AIOKafkaProducer, compression_type=codec) as upstream:
                await upstream.send_and_wait(settings.topic("emails"), json.dumps(email).encode())

        await desk.world.serve(desk.agent)

        await desk.all_were_drafted()
