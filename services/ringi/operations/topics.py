"""Ringi's topics as the brokers really have them."""

from typing import NamedTuple, get_args

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from ringi.core.messages import Topic
from ringi.runtime.settings import Settings


class TopicFacts(NamedTuple):
    name: str
    copies: int
    leaderless: int
    """Partitions that no broker serves."""
    config: dict[str, str]
    """Empty if this user may not see it."""

    @property
    def retention(self) -> float | None:
        """Seconds. Infinite if nothing deletes by age, and None if that cannot be seen."""
        if not self.config:
            return None
        kept = int(self.config["retention.ms"]) / 1000
        return kept if kept >= 0 and "delete" in self.config["cleanup.policy"] else float("inf")


async def describe_topics(
    settings: Settings, admin: AIOKafkaAdminClient
) -> dict[Topic, TopicFacts]:
    """Those that exist, and that this user may see."""
    names: dict[str, Topic] = {settings.topic(name): name for name in get_args(Topic)}
    # Every topic is asked for, because naming a missing one makes some brokers create it.
    listed = {t["topic"]: t["partitions"] for t in await admin.describe_topics()}
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in names if name in listed]
    configs = {
        topic: {entry[0]: entry[1] for entry in entries}
        for response in await admin.describe_configs(resources)
        for _, _, _, topic, entries in response.resources
    }
    return {
        name: TopicFacts(
            topic,
            copies=min((len(partition["replicas"]) for partition in listed[topic]), default=0),
            leaderless=sum(partition["leader"] < 0 for partition in listed[topic]),
            config=configs.get(topic, {}),
        )
        for topic, name in names.items()
        if topic in listed
    }
