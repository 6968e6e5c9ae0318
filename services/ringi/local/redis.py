"""One real Redis on loopback, which has a write on disk before it acknowledges it."""

import asyncio
import platform
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ringi.errors import RingiError
from ringi.local.cache import cached, local_extra, report
from ringi.local.ports import HOST
from ringi.local.programs import on_path
from ringi.local.server import Server

_CONFIG = {
    "bind": HOST,
    "appendonly": "yes",
    "appendfsync": "always",
    "maxmemory-policy": "noeviction",
    "save": '""',
}


class Redis(Server):
    """`config` adds lines to redis.conf, or replaces them: `{"maxmemory": "1gb"}`."""

    name = "Redis"
    ready_line = "Ready to accept connections"

    def __init__(self, directory: Path, config: Mapping[str, object] | None = None) -> None:
        super().__init__(directory)
        self.address = f"redis://{HOST}:{self.port}"
        self.config: dict[str, object] = {**_CONFIG, "port": self.port, **(config or {})}

    def prepare(self) -> list[str | Path]:
        file = self.directory / "redis.conf"
        # Only at first: Redis records a change of role in this file, and must find it on restart.
        if self._child is None:
            file.write_text("".join(f"{key} {value}\n" for key, value in self.config.items()))
        return [find_redis(), file]


def find_redis() -> Path:
    """Redis from PATH if it is 7.2 or newer, or else conda-forge's, downloaded on first use."""
    if redis := on_path("redis-server", "--version", r"v=(\d+)\.(\d+)", at_least=(7, 2)):
        return redis
    return cached(f"redis-8-{platform.machine()}", _download) / "env" / "bin" / "redis-server"


def _download(target: Path) -> None:
    with local_extra("run Redis without redis-server 7.2 or newer on PATH"):
        from rattler import Gateway, VirtualPackage, install, solve

    downloads = target / "downloads"

    async def fetch() -> None:
        packages = await solve(
            ["conda-forge"],
            ["redis-server 8.*"],
            gateway=Gateway(cache_dir=downloads),
            virtual_packages=VirtualPackage.detect(),
        )
        megabytes = sum(package.size or 0 for package in packages) / 1e6
        report(f"  {len(packages)} packages, {megabytes:.0f} MB")
        # This checks each package against the SHA-256 in the channel's index.
        await install(packages, target / "env", cache_dir=downloads, show_progress=False)

    report(f"Downloading Redis into {target} (first run only)")
    try:
        # In a thread of its own, since the caller's may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, fetch()).result()
    except Exception as error:  # Rattler's errors share no base class.
        raise RingiError(
            f"Cannot download Redis from conda-forge: {error}. Check the network and try again, "
            "or put redis-server 7.2 or newer on PATH."
        ) from error
    shutil.rmtree(downloads)
