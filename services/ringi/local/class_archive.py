"""Java's archive of ready-parsed classes, which nearly halves the time Kafka takes to start."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ringi.local.cache import cache_directory
from ringi.local.process import Child


class ClassArchive:
    """Until the archive exists, each start lists the classes it loads and then tries to build it.

    That takes several seconds, so it happens in the background and nobody waits for it.
    """

    def __init__(self, java: Sequence[str | Path], directory: Path) -> None:
        self._java = java
        self._directory = directory
        self._loaded = directory / "classes.loaded"
        # An archive fits one build of Java, one set of flags and one class path.
        identity = f"{java} {Path(java[0]).stat().st_mtime}"
        name = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self.file = cache_directory() / f"kafka-classes-{name}.jsa"

    @property
    def flag(self) -> str:
        if self.file.exists():
            return f"-XX:SharedArchiveFile={self.file}"
        return f"-XX:DumpLoadedClassList={self._loaded}"

    def build(self) -> Child | None:
        """Start building it, if need be. Call this once a server given `flag` is ready."""
        if self.file.exists() or not self._loaded.exists():
            return None
        # The server is still adding to its list, so the last line may be half written.
        listing = self._directory / "classes.listed"
        listing.write_bytes(self._loaded.read_bytes().rpartition(b"\n")[0] + b"\n")
        dump = [*self._java, "-Xshare:dump", f"-XX:SharedClassListFile={listing}"]
        # Renamed when whole, as Java may crash on half an archive.
        script = 'nice "$@" -XX:SharedArchiveFile="$0.$$" && mv -f "$0.$$" "$0"'
        return Child(["/bin/sh", "-c", script, self.file, *dump], self._directory / "classes.log")
