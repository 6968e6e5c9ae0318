from collections.abc import Iterator

import pytest

from tests.observability.collector import Collector


@pytest.fixture
def collector() -> Iterator[Collector]:
    with Collector() as running:
        yield running
