"""Structured logs. They name runs, tools and kinds of error, and never hold users' content."""

import linecache
import logging
import sys
import sysconfig
import traceback
import warnings
from itertools import accumulate, takewhile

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
    # This does nothing if the application has set up `logging` itself.
    logging.basicConfig(handlers=[_Relay()])
    warnings.showwarning = _show_warning
    # It logs every failed attempt of every request. Ringi logs the outage once, and its end.
    logging.getLogger("aiokafka").setLevel(logging.INFO if level == "debug" else logging.CRITICAL)


def where(error: BaseException) -> dict[str, object]:
    """An exception's type and stack. Its message is left out, since it may quote an email."""
    frames = traceback.extract_tb(error.__traceback__)[-6:]
    return {
        "error": type(error).__name__,
        "frames": [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames],
    }


class _Relay(logging.Handler):
    """Writes the records of `logging` as Ringi's own. A library's lose the values they quote."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # uvloop has no frames of its own, so what it logs seems to come from anywhere.
            if record.name == "asyncio":
                text = str(record.msg).partition("\n")[0].partition("(")[0]
            elif _in_a_library(record.pathname):
                text = _own_words(str(record.msg), record.pathname)
            else:
                text = record.getMessage()
            error = record.exc_info and record.exc_info[1]
            level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
            at = f"{record.pathname}:{record.lineno}"
            log.log(level, text, logger=record.name, at=at, **(where(error) if error else {}))
        except Exception as error:
            log.error("a log record could not be written", logger=record.name, **where(error))


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: str | None = None,
) -> None:
    text = _own_words(str(message), filename)
    log.warning(text, logger="warnings", category=category.__name__, at=f"{filename}:{lineno}")


def _in_a_library(path: str) -> bool:
    return "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))


def _own_words(message: str, path: str) -> str:
    """As much of a message as is spelled out in the code that wrote it. The rest is data."""
    source = "".join(linecache.getlines(path))
    starts = accumulate(message[:300].split(" "), lambda start, word: f"{start} {word}")
    own = ["", *takewhile(source.__contains__, starts)][-1]
    return own if own == message else f"{own} …".lstrip()
