"""The record of an approval request: how it opens, and how it lapses."""

from typing import Any, Literal

from msgspec.structs import replace

from ringi.core.events import Requested
from ringi.core.policy import Vote
from ringi.core.run import OpenCall, Run
from ringi.core.steps import ApprovalStatus, ApprovalStep, ApprovalType


def step_for(
    call: OpenCall, type: ApprovalType, status: ApprovalStatus, now: float, **fields: Any
) -> ApprovalStep:
    assert call.approval_id
    return ApprovalStep(
        at=now,
        type=type,
        status=status,
        call_id=call.id,
        approval_id=call.approval_id,
        tool=call.tool,
        arguments=call.arguments,
        expires_at=call.expires_at,
        approved_by=tuple(vote.by for vote in call.votes),
        **fields,
    )


def signed(step: ApprovalStep, vote: Vote) -> ApprovalStep:
    """The step as the answer to one person's decision."""
    return replace(step, by=vote.by, key=vote.key, comment=vote.comment, source=vote.source)


def refusal(about: ApprovalStep, vote: Vote, reason: str, detail: str, now: float) -> ApprovalStep:
    refused = replace(about, at=now, type="decision_refused", reason=reason, detail=detail)
    return signed(refused, vote)


def how_it_ended(step: ApprovalStep) -> str:
    who = ", ".join(step.approved_by) if step.status == "approved" else step.by
    if step.status in ("approved", "rejected"):
        return f"The request was already {step.status} by {who}."
    return f"The request was already {step.status}. {step.detail}"


def end_request(run: Run, call: OpenCall, step: ApprovalStep) -> Run:
    """Record a request's end. Whoever had an edit under review is owed an answer too."""
    run = run.with_step(step)
    if call.edit:
        run = run.with_step(refusal(step, call.edit.vote, "too_late", how_it_ended(step), step.at))
    return run


def withdraw(
    run: Run,
    call: OpenCall,
    reason: str,
    detail: str,
    now: float,
    status: Literal["withdrawn", "expired"] = "withdrawn",
) -> Run:
    """Void a call's request or its unused approval, if it has either."""
    if not call.approval_id:
        return run
    return end_request(run, call, step_for(call, status, status, now, reason=reason, detail=detail))


def on_requested(run: Run, event: Requested, now: float) -> Run:
    if not (call := run.call(event.call_id, "gated")):
        return run
    call = replace(call, stage="pending", approval_id=event.approval_id, requested_at=now)
    return run.with_call(call).with_step(step_for(call, "requested", "pending", now))
