"""What logs and spans may say of a run: ids, codes and numbers, and nothing that anyone wrote."""

from ringi.core.announce import step_event
from ringi.core.base import Json
from ringi.core.run import Run
from ringi.core.steps import Ending, Result
from ringi.runtime.telemetry.logs import log

UNCHECKED = "(unchecked)"


def ids_of(run: Run) -> Json:
    """A run that Ringi does not trace may still belong to its sender's trace."""
    trace = run.trace or run.traceparent
    return {"run_id": run.id, "trace_id": trace and trace[3:35]}


def tool_of(result: Result) -> str:
    """Until the executor has found it on the allow-list, a tool's name is the model's own text."""
    unchecked = result.status == "skipped" and not result.approval_id
    return UNCHECKED if unchecked or result.cause == "unknown_tool" else result.tool


def log_steps(run: Run, first: int, *, each: bool) -> None:
    """A line for a hand-off, and for `each` step if that is wanted."""
    for seq, step in enumerate(run.steps[first:], first):
        if type(step) is Ending and step.status == "handed_off":
            log.warning("handed off", reason=step.reason, model_turns=run.turns, **ids_of(run))
        if each:
            facts = {name: fact for name, fact in _facts(run, seq).items() if fact is not None}
            log.debug("step", seq=seq, **facts, **ids_of(run))


def _facts(run: Run, seq: int) -> Json:
    if isinstance(step := run.steps[seq], Ending):
        return {"kind": "outcome", "status": step.status, "reason": step.reason}
    if not (record := step_event(run, seq)):
        return {}
    return {
        "kind": record.kind,
        "status": record.status,
        "model": record.model,
        "tool": tool_of(step) if isinstance(step, Result) else record.tool,
        "call_id": record.call_id,
        "reason": None if record.kind == "model" else record.reason,
        "seconds": record.seconds,
    }
