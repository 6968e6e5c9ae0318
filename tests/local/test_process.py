"""A child ends with its parent, however the parent ends, and not before."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from ringi.errors import RingiError
from ringi.local.process import Child
from tests.local.processes import wait_until_gone

ENDS_POLITELY = ["sh", "-c", "trap 'exit 7' TERM; sleep 600 & echo $! up; wait"]

PARENT = f"""
import os, pathlib, sys
from ringi.local.process import Child
child = Child({ENDS_POLITELY}, pathlib.Path(sys.argv[1]))
child.wait_until(lambda: "up" in child.output())
if "fork" in sys.argv and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
try:
    print(child.pid, child.output().split()[0], flush=True)
    sys.stdin.read()
except KeyboardInterrupt:
    child.stop()
    print(child.returncode)
"""


def parent(tmp_path: Path, *arguments: str) -> subprocess.Popen[str]:
    # A run started in the background inherits an ignored SIGINT.
    hear_ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    return subprocess.Popen(
        [sys.executable, "-c", hear_ctrl_c + PARENT, tmp_path / "log", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def started(tmp_path: Path) -> Child:
    child = Child(ENDS_POLITELY, tmp_path / "log")
    child.wait_until(lambda: "up" in child.output())
    return child


@pytest.mark.parametrize("circumstance", ["running", "paused", "fork"])
def test_a_killed_parent_takes_its_child_and_grandchild_with_it(
    tmp_path: Path, circumstance: str
) -> None:
    with parent(tmp_path, circumstance) as command:
        child, grandchild = map(int, command.stdout.readline().split())
        if circumstance == "paused":
            os.kill(child, signal.SIGSTOP)
        command.kill()
        wait_until_gone(child, grandchild)


def test_ctrl_c_reaches_only_the_parent_which_then_stops_its_child(tmp_path: Path) -> None:
    with parent(tmp_path) as command:
        child = int(command.stdout.readline().split()[0])
        assert os.getpgid(child) != command.pid
        os.killpg(command.pid, signal.SIGINT)
        assert command.stdout.readline() == "7\n"


def test_a_child_outlives_the_thread_that_started_it(tmp_path: Path) -> None:
    with ThreadPoolExecutor(1) as thread:
        child = thread.submit(started, tmp_path).result()
    child.stop()
    assert child.returncode == 7


def test_a_paused_child_still_stops_cleanly_and_leaves_nothing_behind(tmp_path: Path) -> None:
    descriptors = psutil.Process().num_fds()
    with started(tmp_path) as child:
        guard = os.getpgid(child.pid)
        os.kill(child.pid, signal.SIGSTOP)
    assert child.returncode == 7
    wait_until_gone(guard, int(child.output().split()[0]))
    assert psutil.Process().num_fds() <= descriptors


def test_a_child_that_ignores_the_request_to_stop_is_killed(tmp_path: Path) -> None:
    child = Child(["sh", "-c", "trap '' TERM; echo up; sleep 600"], tmp_path / "log")
    child.wait_until(child.output)
    child.stop(timeout=0.05)
    assert child.returncode == -signal.SIGKILL


def test_an_early_exit_is_reported_with_this_runs_log_only(tmp_path: Path) -> None:
    log = tmp_path / "log"
    log.write_text("yesterday's trouble\n")
    with (
        Child(["sh", "-c", "echo no disk >&2; exit 3"], log, name="Planner") as child,
        pytest.raises(RingiError, match=r"Planner exited with status 3.*:\n  no disk$"),
    ):
        child.wait_until(lambda: False)


def test_a_missing_program_is_named(tmp_path: Path) -> None:
    with pytest.raises(RingiError, match=r"Cannot start absent: .*No such file"):
        Child([tmp_path / "absent"], tmp_path / "log")


def test_killing_a_child_again_leaves_its_successor_alone(tmp_path: Path) -> None:
    first = Child(["sleep", "60"], tmp_path / "log")
    first.kill()
    waits = f"until test -e {tmp_path}/go; do sleep 0.05; done"
    second = Child(["sh", "-c", waits], tmp_path / "log")

    first.kill()

    (tmp_path / "go").touch()
    assert second.wait(60) == 0
