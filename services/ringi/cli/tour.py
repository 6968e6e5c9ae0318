"""What `ringi demo` shows: sample emails going through the three services, step by step."""

import asyncio
import sys
from importlib.resources import files

from rich.console import Console
from rich.text import Text

import ringi.planner.providers.anthropic  # noqa: F401 (the slowest import, made while Kafka starts)
from ringi.cli.output import err, out, plain, print_json
from ringi.cli.timeline import outcome_panel, request_panel, status_text, summary
from ringi.client import Client, open_client
from ringi.core.messages import ApprovalEvent, Decision, Outcome, StepEvent
from ringi.errors import RingiError
from ringi.examples.stock_desk import agent
from ringi.runtime import metrics
from ringi.runtime.controls import Controls
from ringi.runtime.keys import new_key
from ringi.runtime.settings import load_settings
from ringi.runtime.store import open_store
from ringi.serving import serving


async def tour(env: dict[str, str], *, ask: bool, as_json: bool) -> None:
    settings = load_settings(env, decision_keys=new_key("demo"), http_port=0, partitions=1)
    console = err if as_json else out
    samples = files("ringi.examples.stock_desk").joinpath("samples.jsonl").read_bytes()
    async with (
        serving(agent, settings),
        open_client(settings) as client,
        open_store(settings) as store,
    ):
        watchdog = asyncio.create_task(_until_blocked(Controls(store)))
        for sample in samples.splitlines():
            following = asyncio.create_task(_follow(client, sample, console, ask=ask))
            await asyncio.wait([following, watchdog], return_when=asyncio.FIRST_COMPLETED)
            if watchdog.done():
                following.cancel()
                raise RingiError(f"The model cannot be used: {watchdog.result()}")
            if as_json:
                print_json(following.result())
            else:
                console.print(outcome_panel(following.result()))
        watchdog.cancel()
    _print_counters(console)


async def _follow(client: Client, sample: bytes, console: Console, *, ask: bool) -> Outcome:
    letter = client.prepare(sample)
    console.print()
    console.rule(Text(f"{letter.email.sender}: {letter.email.subject}"), align="left")
    console.print(plain(letter.email.text), "", style="dim", sep="\n")
    async with client.events("steps", "approvals", "outcomes") as events:
        await client.post([letter])
        # Three topics, so the events are put back in order. Step 0 is the email itself.
        arrived: dict[tuple[int, bool], StepEvent | ApprovalEvent | Outcome] = {}
        expected = 1, False
        while True:
            event = await anext(events)
            arrived[event.seq, isinstance(event, ApprovalEvent)] = event
            while event := arrived.pop(expected, None):
                if isinstance(event, Outcome):
                    return event
                expected = event.seq + 1, False
                if isinstance(event, StepEvent):
                    line = f"  {event.kind:<9}", status_text(event.status), f" {summary(event)}"
                    console.print(Text.assemble(*line))
                    if event.status == "requested":
                        expected = event.seq, True
                else:
                    await _decide(client, event, console, ask=ask)


async def _decide(client: Client, request: ApprovalEvent, console: Console, *, ask: bool) -> None:
    assert request.context
    console.print(
        request_panel(request.approval_id, request.tool, request.arguments, request.context)
    )
    if not ask:
        console.print("Approving for you, with a signed message on the decisions topic.")
        return await client.submit(Decision(request.approval_id, "approve", "demo"))
    console.print("Approve? [y/N] ", style="bold", end="")
    typed, loop = asyncio.Event(), asyncio.get_running_loop()
    # Not a thread: one that waits in input() would keep Ctrl-C from ending the demo.
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    agreed = sys.stdin.readline().strip().lower() in ("y", "yes")
    return await client.submit(
        Decision(request.approval_id, "approve" if agreed else "reject", "you")
    )


async def _until_blocked(controls: Controls) -> str:
    """A deployment waits days for its provider. Someone at a terminal wants to be told."""
    while True:
        await asyncio.sleep(0.5)
        pause = (await controls.pauses()).get("provider")
        if pause and (pause.trouble == "blocked" or pause.strikes >= 3):
            return pause.reason


def _print_counters(console: Console) -> None:
    console.print()
    console.rule("Counters, as Prometheus sees them", align="left")
    for counter in (metrics.RUNS, metrics.STEPS, metrics.LIMIT_HITS):
        for sample in (s for family in counter.collect() for s in family.samples if s.value):
            labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
            console.print(f"{sample.name}{{{labels}}} {sample.value:g}")
