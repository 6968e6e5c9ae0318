"""What every form of the report shows, and in which words."""

from collections.abc import Callable
from typing import NamedTuple

from ringi.evals.report import Totals, Trial
from ringi.evals.scoring import shown


class Measure(NamedTuple):
    name: str
    short: str
    show: Callable[[Totals], str]


def latency(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _each(total: float, totals: Totals) -> str:
    return f"{total / totals.trials:,.2f}".rstrip("0").rstrip(".")


def _matches(totals: Totals) -> str:
    checked = totals.trajectories_checked
    return f"{totals.trajectories_matched}/{checked}" if checked else "-"


def _tokens(totals: Totals) -> str:
    return f"{(totals.usage.input_tokens + totals.usage.output_tokens) / totals.trials:,.0f}"


def _cost(totals: Totals) -> str:
    return "-" if totals.cost_usd is None else f"${totals.cost_usd / totals.trials:.4f}"


# Means for one run, so that a case, a suite and any number of repeats can be read side by side.
MEASURES = (
    Measure("Success", "Pass", lambda t: f"{t.passed}/{t.trials}"),
    Measure("Trajectory match", "Path", _matches),
    Measure("Tool calls", "Calls", lambda t: _each(t.tool_calls, t)),
    Measure("Needless lookups", "Waste", lambda t: _each(t.needless_lookups, t)),
    Measure("Approvals asked", "Asks", lambda t: _each(t.approvals, t)),
    Measure("Steps", "Steps", lambda t: _each(t.steps, t)),
    Measure("Median latency", "Time", lambda t: latency(t.median_seconds)),
    Measure("Tokens", "Tokens", _tokens),
    Measure("Cost", "Cost", _cost),
)


def in_all(totals: Totals) -> str:
    usage = totals.usage
    cost = "no price for this model" if totals.cost_usd is None else f"${totals.cost_usd:.4f}"
    return (
        f"In all: {totals.tool_calls:,} tool calls, {totals.needless_lookups:,} needless lookups, "
        f"{totals.approvals:,} approvals, {totals.steps:,} steps, {usage.input_tokens:,} tokens in "
        f"and {usage.output_tokens:,} out, {cost}. "
        f"95% of runs took at most {latency(totals.p95_seconds)}."
    )


def path_of(trial: Trial) -> list[str]:
    """A trajectory, one call a line, then how it ended."""
    lines = []
    for call in trial.calls:
        notes = [call.status] * (call.status != "succeeded") + ["needless"] * call.needless
        notes += [f"edited to {shown(call.edited)}"] if call.edited else []
        aside = f" ({', '.join(notes)})" if notes else ""
        lines.append(f"{call.tool} {shown(call.arguments)}{aside}")
    return [*lines, f"{trial.status} ({trial.reason})" if trial.reason else trial.status]
