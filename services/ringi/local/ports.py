"""Free loopback ports that stay free until their server binds them."""

import atexit
import random
import socket
from collections import deque

from ringi.errors import RingiError

HOST = "127.0.0.1"

# Below the range that the kernel gives to outgoing connections. From within it, a client that
# keeps retrying could take the very port that its stopped server is about to come back on.
_PORTS = range(12000, 32000)
_MAX_CLAIMS = 64
_claims: deque[socket.socket] = deque()


def free_port() -> int:
    """A TCP port that nothing listens on, and that no other Ringi process has just been given."""
    for port in random.SystemRandom().sample(_PORTS, 200):
        # Kafka takes seconds to bind. Holding the UDP port of the same number tells others that
        # this one is spoken for, without standing in Kafka's way.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _MAX_CLAIMS:
            _claims.popleft().close()
        return port
    raise RingiError(f"Found no free port on {HOST} from {_PORTS.start} to {_PORTS.stop}.")


@atexit.register
def _release_claims() -> None:
    while _claims:
        _claims.pop().close()
