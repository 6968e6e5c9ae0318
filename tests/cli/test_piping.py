"""Output that is larger than the pipe it goes into."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path


def test_unbuffered_output_is_whole_after_an_interrupted_write(tmp_path: Path) -> None:
    email = tmp_path / "email.json"
    email.write_text(json.dumps({"from": "sato@aoba.example", "text": "在庫 " * 25_000}))
    command = [sys.executable, "-u", "-m", "ringi", "inspect", "--json", email]
    whole = subprocess.check_output(command, timeout=60)

    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first = os.read(process.stdout.fileno(), 1)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        rest = process.stdout.read()

    assert len(first + rest) == len(whole) > 2**17
