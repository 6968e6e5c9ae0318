"""The deployments that other tests rely on really are locked, sharded and replicated."""

from pathlib import Path

import pytest
import redis
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaConnectionError, TopicAuthorizationFailedError

from tests.deployments import servers

pytestmark = pytest.mark.long


async def send(options: dict[str, object]) -> int:
    producer = AIOKafkaProducer(**options)
    try:
        await producer.start()
        return (await producer.send_and_wait("orders", b"A-17")).offset
    finally:
        await producer.stop()


@pytest.mark.parametrize("authorizer", [False, True])
async def test_secure_kafka_admits_only_those_it_should(tmp_path: Path, authorizer: bool) -> None:
    with servers.secure_kafka(tmp_path, ["planner"], authorizer=authorizer) as kafka:
        admin = AIOKafkaAdminClient(**kafka.client_options())
        await admin.start()
        await admin.create_topics([NewTopic("orders", 1, 1)])
        await admin.close()
        assert await send(kafka.client_options("admin")) == 0

        with pytest.raises(KafkaConnectionError):
            await send(kafka.client_options("planner") | {"sasl_plain_password": "wrong"})
        if authorizer:
            with pytest.raises(TopicAuthorizationFailedError):
                await send(kafka.client_options("planner"))
        else:
            assert await send(kafka.client_options("planner")) == 1


def test_secure_redis_needs_tls_and_a_password_and_keeps_its_data(tmp_path: Path) -> None:
    with servers.secure_redis(tmp_path) as secure:
        with redis.from_url(secure.address, ssl_ca_certs=secure.ca_file) as client:
            client.pipeline().set("order", "A-17").set("qty", 3).execute()
        secure.server.kill()
        secure.server.start()
        with redis.from_url(secure.address, ssl_ca_certs=secure.ca_file) as client:
            assert client.get("order") == b"A-17"

        where = f"127.0.0.1:{secure.server.port}"
        with pytest.raises(redis.AuthenticationError):
            redis.from_url(f"rediss://{where}", ssl_ca_certs=secure.ca_file).ping()
        with pytest.raises(redis.ConnectionError):
            redis.from_url(f"redis://ringi:{secure.password}@{where}").ping()


def test_the_cluster_spreads_keys_over_three_nodes(tmp_path: Path) -> None:
    with servers.redis_cluster(tmp_path) as cluster:
        with redis.RedisCluster.from_url(cluster.addresses[0]) as client:
            for n in range(30):
                client.set(f"run:{n}", n)
        sizes = [redis.from_url(address).dbsize() for address in cluster.addresses]
    assert sum(sizes) == 30
    assert min(sizes) > 0


def test_a_replica_takes_over_and_the_old_primary_rejoins(tmp_path: Path) -> None:
    with servers.redis_with_sentinels(tmp_path) as deployment:
        old = deployment.primary()
        with redis.from_url(old.address) as client:
            client.set("order", "A-17")
            assert client.wait(2, 0) == 2
        old.kill()

        assert deployment.primary() is not old
        with redis.Sentinel(deployment.addresses).master_for(deployment.service) as client:
            assert client.getdel("order") == b"A-17"

        old.start()
        deployment.wait_until_settled()
        with redis.from_url(old.address) as client:
            assert client.info("replication")["role"] == "slave"
