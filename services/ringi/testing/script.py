"""Decides what happens to a request: which reply, which fault, and whether it waits."""

import asyncio
import inspect
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

from ringi.testing.replies import Fault, Responder, ScriptedReply, Step, answer
from ringi.testing.transcript import Violation
from ringi.testing.view import Conversation


class Signal:
    """An event that one thread sets and any event loop awaits."""

    def __init__(self) -> None:
        self._future: Future[None] = Future()
        # A running future cannot be cancelled, so one waiter giving up leaves the rest waiting.
        self._future.set_running_or_notify_cancel()

    @property
    def is_set(self) -> bool:
        return self._future.done()

    def set(self) -> None:
        if not self.is_set:
            self._future.set_result(None)

    async def wait(self, what: str = "", timeout: float | None = None) -> None:
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._future), timeout)
        except TimeoutError:
            raise AssertionError(f"{what} did not come within {timeout} s.") from None


@dataclass
class Selector:
    """Picks out the next `times` requests that match, or all of them if that is None."""

    when: str | None
    turn: int | None
    times: int | None

    def takes(self, conversation: Conversation | None) -> bool:
        if self.when is not None and not (conversation and conversation.mentions(self.when)):
            return False
        if self.turn is not None and not (conversation and conversation.turn == self.turn):
            return False
        if self.times is None:
            return True
        self.times -= 1
        return self.times >= 0


class Hold:
    """Keeps requests waiting until it is released, or until its `with` block ends."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._reached = Signal()
        self._released = Signal()

    async def reached(self, timeout: float = 60) -> None:
        """Wait until a request is being held."""
        await self._reached.wait("A request to hold", timeout)

    def release(self) -> None:
        self._released.set()

    async def detain(self, conversation: Conversation) -> None:
        if not self._released.is_set and self._selector.takes(conversation):
            self._reached.set()
            await self._released.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Script:
    def __init__(self, responder: Responder | None) -> None:
        self.responder = responder
        self.turns: dict[str | None, tuple[Step, ...]] = {}
        self.faults: list[tuple[Selector, Fault]] = []
        self.holds: list[Hold] = []

    def fault(self, conversation: Conversation | None) -> Fault | None:
        return next((fault for which, fault in self.faults if which.takes(conversation)), None)

    async def play(self, conversation: Conversation) -> ScriptedReply | Fault:
        for hold in self.holds:
            await hold.detain(conversation)
        step = self.fault(conversation) or self._step(conversation)
        while callable(step):
            given = step(conversation)
            step = await given if inspect.isawaitable(given) else given
        if isinstance(step, ScriptedReply | Fault):
            return step
        if step is None:
            raise TypeError("A reply function returned None.")
        return ScriptedReply(step) if isinstance(step, str) else answer(step)

    def _step(self, conversation: Conversation) -> Step:
        matches = [when for when in list(self.turns) if when and conversation.mentions(when)]
        steps = self.turns.get(max(matches, key=len, default=None), ())
        if conversation.turn <= len(steps):
            return steps[conversation.turn - 1]
        if self.responder is None:
            opening = "".join(conversation.user_texts)[:200]
            raise Violation(
                f"The script has no reply for turn {conversation.turn} of {opening!r}. "
                "Add one with will_reply()."
            )
        return self.responder
