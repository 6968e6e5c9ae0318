"""Prometheus metrics. A step is counted by the worker that committed it, so replicas add up."""

from collections.abc import Sequence
from itertools import product

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from ringi.core.events import Due, Event
from ringi.core.run import Run
from ringi.core.steps import ApprovalStep, Ending, Result, Turn

disable_created_metrics()  # type: ignore[no-untyped-call]

LIMITS = {
    "step_limit": "steps",
    "cost_limit": "cost",
    "time_limit": "time",
    "repeat_limit": "repeats",
    "pause_limit": "pause",
}
_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600)

STEPS = Counter("ringi_steps", "Steps committed.", ["kind", "result"])
RUNS = Counter("ringi_runs", "Runs ended.", ["status", "reason"])
LIMIT_HITS = Counter("ringi_loop_limit_hits", "Runs handed off at a limit.", ["limit"])
STEPS_PER_RUN = Histogram(
    "ringi_steps_per_run", "Model turns of ended runs.", buckets=(0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
)
MODEL_SECONDS = Histogram("ringi_model_seconds", "Model turns.", ["model"], buckets=_SECONDS)
MODEL_ERRORS = Counter("ringi_model_errors", "Model calls that gave no reply.", ["trouble"])
TOKENS = Counter("ringi_tokens", "Tokens. Input includes the cached ones.", ["model", "type"])
COST = Counter("ringi_cost_usd", "The price of model turns that have one.", ["model"])
TOOL_SECONDS = Histogram("ringi_tool_seconds", "Tool calls.", ["tool"], buckets=_SECONDS)
TOOL_ERRORS = Counter("ringi_tool_errors", "Failed attempts at a tool.", ["tool", "cause"])
TOOL_RETRIES = Counter("ringi_tool_retries", "Attempts after the first.", ["tool"])
DENIALS = Counter("ringi_policy_denials", "Calls that were not allowed to run.", ["cause"])
UNKNOWN_OUTCOMES = Counter("ringi_unknown_outcomes", "Writes that may or may not have happened.")
WORKERS_LOST = Counter("ringi_leases_lost", "Times that a run lost its worker.")
DUPLICATES = Counter("ringi_duplicate_emails", "Emails that had been seen before.")
DEAD_LETTERS = Counter("ringi_dead_letters", "Records set aside.", ["reason"])
CONSUMER_RESTARTS = Counter("ringi_consumer_restarts", "Consumers replaced.", ["topic"])
CONSUMER_LAG = Gauge("ringi_consumer_lag", "Records waiting for this replica.", ["topic"])
INTAKE_AGE = Gauge("ringi_intake_age_seconds", "How long the latest emails taken had waited.")


def _start_at_zero(counter: Counter, *labels: Sequence[str]) -> None:
    """`increase()` cannot see a series go from absent to 1."""
    for values in product(*labels):
        counter.labels(*values)


_start_at_zero(STEPS, ["model"], ["calls", "answer"])
_start_at_zero(STEPS, ["tool"], ["succeeded", "failed"])
_start_at_zero(RUNS, ["drafted"], [""])
_start_at_zero(RUNS, ["handed_off"], [*LIMITS, "outcome_unknown", "poison", "approval_expired"])
_start_at_zero(LIMIT_HITS, list(LIMITS.values()))
_start_at_zero(MODEL_ERRORS, ["busy", "blocked", "flaky", "too_long", "rejected"])
_start_at_zero(DEAD_LETTERS, ["unreadable", "too_old", "bad_signature"])


def observe(before: Run, run: Run, events: Sequence[Event]) -> None:
    if any(type(event) is Due and event.worker_lost for event in events):
        WORKERS_LOST.inc()
    for step in run.steps[len(before.steps) :]:
        match step:
            case Turn():
                _count_turn(step)
            case Result():
                _count_result(step)
            case ApprovalStep():
                STEPS.labels("approval", step.type).inc()
            case Ending():
                RUNS.labels(step.status, step.reason or "").inc()
                STEPS_PER_RUN.observe(run.turns)
                if step.reason in LIMITS:
                    LIMIT_HITS.labels(LIMITS[step.reason]).inc()


def _count_turn(turn: Turn) -> None:
    STEPS.labels("model", turn.stop).inc()
    MODEL_SECONDS.labels(turn.model).observe(turn.seconds)
    if turn.cost:
        COST.labels(turn.model).inc(float(turn.cost.usd))
    if usage := turn.usage:
        for name in usage.__struct_fields__:
            if count := getattr(usage, name):
                TOKENS.labels(turn.model, name.removesuffix("_tokens")).inc(count)


def _count_result(result: Result) -> None:
    STEPS.labels("tool", result.status).inc()
    # Only a tool on the allow-list has attempts, so the model cannot invent label values.
    if result.attempts:
        TOOL_SECONDS.labels(result.tool).observe(result.seconds)
    if result.status == "denied":
        DENIALS.labels(result.cause).inc()
    if result.status == "unknown":
        UNKNOWN_OUTCOMES.inc()
