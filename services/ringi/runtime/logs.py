"""Structured logs. They name runs, tools and kinds of error, and never hold users' content."""

import logging
import sys
import traceback

import structlog

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


def configure_logs(level: str) -> None:
    """JSON lines on standard error, or plain lines if that is a terminal."""
    render: structlog.typing.Processor = structlog.processors.JSONRenderer(ensure_ascii=False)
    if sys.stderr.isatty():
        render = structlog.dev.ConsoleRenderer()
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # It logs every failed attempt of every request. Ringi logs the outage once, and its end.
    logging.getLogger("aiokafka").setLevel(logging.INFO if level == "debug" else logging.CRITICAL)


def where(error: BaseException) -> dict[str, object]:
    """An exception's type and stack. Its message is left out, since it may quote an email."""
    frames = traceback.extract_tb(error.__traceback__)[-6:]
    return {
        "error": type(error).__name__,
        "frames": [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames],
    }
