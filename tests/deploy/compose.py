"""deploy/compose, as Docker Compose itself reads it."""

import json
import os
from pathlib import Path
from typing import Any

from tests.deploy.programs import copy_of_deploy, fetched, output_of
from tests.test_docs import block


class Compose:
    def __init__(self, folder: Path) -> None:
        self.folder = copy_of_deploy(folder) / "compose"
        (shims := folder / "bin").mkdir()
        (shims / "docker").write_text(f'#!/bin/sh\nshift\nexec {fetched("docker-compose")} "$@"\n')
        (shims / "docker").chmod(0o755)
        # A socket that is not there, so that no engine on this machine is ever asked for anything.
        self.env = {"PATH": f"{shims}:{os.defpath}", "DOCKER_HOST": f"unix://{folder}/none"}

    def write_secrets(self, model_key: str = "model-key") -> None:
        script, env = block("docs/deployment.md", "> .env"), {"ANTHROPIC_API_KEY": model_key}
        output_of("bash", "-ec", script, cwd=self.folder.parent.parent, env=env)

    def shell(self, script: str) -> str:
        return output_of("bash", "-ec", script, cwd=self.folder, env=self.env)

    def services(self) -> dict[str, Any]:
        return json.loads(self.shell("docker compose config --format json"))["services"]
