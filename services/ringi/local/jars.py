"""Kafka's jars: fetched by Maven coordinates, and checked against the hashes in jars.txt."""

import hashlib
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ringi.errors import RingiError
from ringi.local.cache import cached, local_extra, report

JAR_LIST = Path(__file__).with_name("jars.txt")


def kafka_jars() -> list[Path]:
    """The broker's class path, downloaded on first use."""
    listing = JAR_LIST.read_text()
    hashes = dict(line.split() for line in listing.splitlines() if not line.startswith("#"))
    name = f"kafka-{hashlib.sha256(listing.encode()).hexdigest()[:12]}"
    return sorted(cached(name, partial(download, hashes)).glob("*.jar"))


def download(hashes: Mapping[str, str], target: Path) -> None:
    """Put each jar in `target`. Raises `RingiError` if one does not have the SHA-256 given."""
    with local_extra("download Kafka"):
        from jgo.maven import MavenContext

    def fetch(maven: MavenContext, coordinates: str) -> str:
        try:
            jar = maven.create_dependency(coordinates).artifact.resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise RingiError(
                f"Cannot download {coordinates} from Maven Central: {error}. "
                "Check the network, or set HTTPS_PROXY, and try again."
            ) from error
        if (found := sha256(jar)) != hashes[coordinates]:
            raise RingiError(
                f"Refusing to run {coordinates}: its SHA-256 is {found}, not "
                f"{hashes[coordinates]}. The download was damaged or altered. Try again, and "
                "check any proxy between this machine and Maven Central."
            )
        return jar.rename(target / jar.name).name

    report(f"Downloading Kafka into {target} (first run only)")
    with tempfile.TemporaryDirectory(dir=target) as unchecked, ThreadPoolExecutor(8) as pool:
        maven = MavenContext(repo_cache=Path(unchecked), timeout=30)
        for done, name in enumerate(pool.map(partial(fetch, maven), hashes), 1):
            if done % 5 == 0 or done == len(hashes):
                report(f"  {done}/{len(hashes)} {name}")


def sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
