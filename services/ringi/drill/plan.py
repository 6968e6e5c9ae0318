"""Which faults a seed stands for."""

from collections.abc import Collection
from enum import StrEnum
from random import Random
from typing import NamedTuple


class Kind(StrEnum):
    KILL = "kill"
    STALL = "stall"
    TERM = "term"
    KAFKA = "kafka"
    REDIS = "redis"
    MODEL = "model"


class Fault(NamedTuple):
    kind: Kind
    target: str
    """A service, a server or the model. Each suffers one fault at a time."""
    seconds: float
    """How long an outage lasts, or how far past the lease a stall does."""
    pick: int
    """Chooses the replica, or the model's error."""


# One of each kind comes first, so that a short drill leaves none out.
_OPENING = [
    (Kind.KILL, "executor"),
    (Kind.STALL, "executor"),
    (Kind.TERM, "executor"),
    (Kind.KAFKA, "kafka"),
    (Kind.REDIS, "redis"),
    (Kind.MODEL, "model"),
]
_DECK = [
    *_OPENING,
    *[(Kind.KILL, service) for service in ("planner", "executor", "approval")] * 2,
    *[(kind, service) for kind in (Kind.STALL, Kind.TERM) for service in ("planner", "approval")],
    (Kind.REDIS, "redis"),
    *[(Kind.MODEL, "model")] * 2,
]
_SECONDS = (1, 1, 2, 2, 3, 4, 10)  # The longest outlasts a default lease.


def plan_faults(seed: int, count: int, only: Collection[Kind] = ()) -> list[Fault]:
    """Dealt from a shuffled deck, so that every seed gets the same mix in another order."""
    random, faults, deck = Random(f"{seed} faults"), list[Fault](), _OPENING
    while len(faults) < count:
        cards = [(kind, target) for kind, target in deck if not only or kind in only]
        random.shuffle(cards)
        faults += [Fault(*card, random.choice(_SECONDS), random.randrange(1000)) for card in cards]
        deck = _DECK
    return faults[:count]
