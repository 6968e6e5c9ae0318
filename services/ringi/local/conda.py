"""Programs from conda-forge, installed without conda."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ringi.errors import RingiError
from ringi.local.cache import local_extra, report


def download(target: Path, *, name: str, package: str, unless: str) -> None:
    """Install `package` into `target`/env. `unless` is what on PATH would make this needless."""
    with local_extra(f"run {name} without {unless} on PATH"):
        from rattler import Gateway, VirtualPackage, install, solve

    downloads = target / "downloads"

    async def fetch() -> None:
        packages = await solve(
            ["conda-forge"],
            [package],
            gateway=Gateway(cache_dir=downloads),
            virtual_packages=VirtualPackage.detect(),
        )
        megabytes = sum(each.size or 0 for each in packages) / 1e6
        report(f"  {len(packages)} packages, {megabytes:.0f} MB")
        # This checks each package against the SHA-256 in the channel's index.
        await install(packages, target / "env", cache_dir=downloads, show_progress=False)

    report(f"Downloading {name} into {target} (first run only)")
    try:
        # In a thread of its own, since the caller's may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, fetch()).result()
    except Exception as error:  # Rattler's errors share no base class.
        raise RingiError(
            f"Cannot download {name} from conda-forge: {error}. Check the network and try again, "
            f"or put {unless} on PATH."
        ) from error
    shutil.rmtree(downloads)
