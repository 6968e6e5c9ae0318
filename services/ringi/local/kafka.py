"""One real Kafka node, broker and controller together, on loopback."""

import base64
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from ringi.local.jars import kafka_jars
from ringi.local.java import find_java
from ringi.local.ports import HOST, free_port
from ringi.local.process import Child
from ringi.local.server import Server

_MAX_BATCH_BYTES = 80 * 2**20  # A 64 MiB record, with room for its key and headers.

_CONFIG = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "CLIENT",
    "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT",
    # Relative to the server's directory, whose name then needs no escaping.
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    "message.max.bytes": _MAX_BATCH_BYTES,
    "replica.fetch.max.bytes": _MAX_BATCH_BYTES,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    # The defaults of the rest suit a large cluster, and cost a small one time or memory.
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 8 * 2**20,
    # After a crash the broker cannot register until its old session, 9 s by default, has expired.
    "broker.session.timeout.ms": 3000,
    "broker.heartbeat.interval.ms": 500,
}

_JVM_FLAGS = [
    "-Xms256m",
    "-Xmx1g",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Dlog4j.provider=org.apache.logging.log4j.simple.internal.SimpleProvider",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSS",
]


class Kafka(Server):
    """`config` adds to the broker's properties, or replaces them. Clients use listener CLIENT.

    `format_options` go to Kafka's storage tool when the directory is new, as in `--add-scram`.
    """

    name = "Kafka"
    ready_line = "Kafka Server started"

    def __init__(
        self,
        directory: Path,
        config: Mapping[str, object] | None = None,
        *,
        format_options: Sequence[str] = (),
    ) -> None:
        super().__init__(directory)
        self.address = f"{HOST}:{self.port}"
        controller = f"{HOST}:{free_port()}"
        self.config: dict[str, object] = {
            **_CONFIG,
            "listeners": f"CLIENT://{self.address},CONTROLLER://{controller}",
            "advertised.listeners": f"CLIENT://{self.address}",
            "controller.quorum.voters": f"1@{controller}",
            **(config or {}),
        }
        self._format_options = format_options

    def prepare(self) -> list[str | Path]:
        properties = self.directory / "server.properties"
        properties.write_text("".join(f"{key}={value}\n" for key, value in self.config.items()))
        jars = os.pathsep.join(map(str, kafka_jars()))
        java: list[str | Path] = [find_java(), *_JVM_FLAGS, "-cp", jars]
        if not (self.directory / "data" / "meta.properties").exists():
            self._format(java, properties)
        return [*java, "kafka.Kafka", properties]

    def _format(self, java: Sequence[str | Path], properties: Path) -> None:
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        options = [f"--cluster-id={cluster_id}", f"--config={properties}", *self._format_options]
        command = [*java, "kafka.tools.StorageTool", "format", *options]
        with Child(command, self.log, name=self.name, cwd=self.directory) as tool:
            if tool.wait() != 0:
                raise tool.failure("could not format its storage")
