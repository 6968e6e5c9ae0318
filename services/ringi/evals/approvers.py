"""The people in a case: they answer each request as scripted, and never leave one waiting."""

from collections.abc import Sequence

from ringi.core.base import as_text
from ringi.core.messages import Decision
from ringi.core.run import Halt, OpenCall, Run
from ringi.core.steps import ApprovalStep
from ringi.evals.cases import ScriptedDecision

UNDECIDED = "no_decision"
"""The reason given when a case's script cannot answer a request."""


class Approvers:
    def __init__(self, script: Sequence[ScriptedDecision]) -> None:
        self._unused = list(script)
        self._by_call: dict[str, ScriptedDecision] = {}
        self._sent: set[tuple[str, int]] = set()

    def respond(self, run: Run) -> list[Decision] | Halt:
        """The decisions that the run is waiting for and has not been sent, or why it must end."""
        for step in run.every(ApprovalStep):
            if step.type == "decision_refused":
                return Halt(UNDECIDED, f"The scripted decision was refused. {step.detail}")
        decisions = []
        for call in run.calls:
            votes = len(call.votes)
            if call.stage != "pending" or not call.approval_id:
                continue
            if (call.approval_id, votes) in self._sent:
                continue
            if not (scripted := self._script_for(call)):
                shown = as_text(call.arguments, 300)
                return Halt(UNDECIDED, f"No scripted decision covers {call.tool} {shown}.")
            if scripted.decision == "expire":
                return Halt("approval_expired", f"Nobody decided on {call.tool} in time.")
            self._sent.add((call.approval_id, votes))
            # The first person makes the edit. Any others approve what they then see.
            edit, by = None if votes else scripted.edit, f"approver-{votes + 1}"
            decisions.append(
                Decision(call.approval_id, scripted.decision, by, edit, scripted.comment)
            )
        return decisions

    def _script_for(self, call: OpenCall) -> ScriptedDecision | None:
        if call.id not in self._by_call:
            for position, scripted in enumerate(self._unused):
                if scripted.tool in (None, call.tool):
                    self._by_call[call.id] = self._unused.pop(position)
                    break
        return self._by_call.get(call.id)
