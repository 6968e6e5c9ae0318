"""Programs that the user has installed already."""

import re
import shutil
import subprocess
from pathlib import Path


def on_path(name: str, flag: str, pattern: str, at_least: tuple[int, ...]) -> Path | None:
    """The program `name`, if the version that `pattern` finds in `name flag` is new enough."""
    if (program := shutil.which(name)) is None:
        return None
    try:
        said = subprocess.check_output([program, flag], stderr=subprocess.STDOUT, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None  # macOS has a `java` on PATH that only says Java is missing.
    version = re.search(pattern, said.decode(errors="replace"))
    if version and tuple(map(int, version.groups())) >= at_least:
        return Path(program).absolute()
    return None
