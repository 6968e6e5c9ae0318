"""Sending spans through OpenTelemetry's SDK, as the standard OTEL_ variables configure it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from opentelemetry import context
from opentelemetry import trace as api
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import Event as SpanEvent
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from ringi.errors import RingiError
from ringi.runtime.telemetry.logs import log, where
from ringi.runtime.telemetry.spans import Span
from ringi.runtime.telemetry.tracing import variable

FLUSH_SECONDS = 3
"""How long a process that is stopping waits for the collector."""
DELAY_MS = 500
"""The SDK's own default is 5000, and whatever is queued is lost if the process is killed."""

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_SCOPE = InstrumentationScope("ringi")
_FINE, _FAILED = api.Status(), api.Status(api.StatusCode.ERROR)


class Tracer:
    def __init__(self, service: str) -> None:
        capture = variable("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
        self.content = capture in ("span_only", "span_and_event", "true")
        self._resource = Resource.create()
        if str(self._resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({SERVICE_NAME: service}))
        kind = BatchSpanProcessor if self.content else _Discreet
        delay = None if variable("BSP_SCHEDULE_DELAY") else DELAY_MS
        try:
            self._queue = kind(_exporter(), schedule_delay_millis=delay)
            # The SDK's own shutdown would wait half a minute for a collector that is gone.
            self._provider = TracerProvider(resource=self._resource, shutdown_on_exit=False)
        except ValueError as error:
            raise RingiError(f"An OTEL_ variable cannot be used: {error}") from None
        self._provider.add_span_processor(self._queue)
        # An application that has set up its own provider keeps it, for its own spans.
        if isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
            api.set_tracer_provider(self._provider)

    def begin(self, name: str, upstream: str | None) -> str:
        """Choose a run's trace and whether it is sampled, as its span's `traceparent`."""
        ids = self._provider.id_generator
        parent = _context(upstream, remote=True) if upstream else api.INVALID_SPAN_CONTEXT
        trace_id = parent.trace_id or ids.generate_trace_id()
        verdict = self._provider.sampler.should_sample(_inside(parent), trace_id, name)
        sampled = verdict.decision.is_sampled()  # type: ignore[no-untyped-call]
        return f"00-{trace_id:032x}-{ids.generate_span_id():016x}-{sampled:02x}"

    def send(self, trace: str, spans: Iterable[Span]) -> None:
        if not trace.endswith("1"):
            return
        try:
            for span in spans:
                self._queue.on_end(self._finished(trace, span))
        except Exception as error:
            log.error("a span could not be made", **where(error))

    @contextmanager
    def under(self, trace: str | None, span_id: str | None) -> Iterator[None]:
        # A task inherits its context from whichever run started it, so even none must be set.
        parent = _context(trace, span_id) if trace else api.INVALID_SPAN_CONTEXT
        token = context.attach(_inside(parent))
        try:
            yield
        finally:
            context.detach(token)

    def flush(self) -> None:
        # force_flush ignores its timeout.
        flushing = threading.Thread(target=self._queue.force_flush, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("the collector did not take the last spans")

    def _finished(self, trace: str, span: Span) -> ReadableSpan:
        """Built whole, since the SDK's tracer would choose a new id for it."""
        attributes = {name: value for name, value in span.attributes.items() if value is not None}
        if span.error:
            attributes["error.type"] = span.error
        operation = attributes.get("gen_ai.operation.name")
        remote = operation == "invoke_agent"
        return ReadableSpan(
            name=span.name,
            context=_context(trace, span.id),
            parent=_context(trace, span.parent, remote=remote) if span.parent else None,
            resource=self._resource,
            attributes=attributes,
            kind=api.SpanKind.CLIENT if operation == "chat" else api.SpanKind.INTERNAL,
            status=_FAILED if span.error else _FINE,
            start_time=round(span.start * 1000) * 10**6,
            end_time=round(span.end * 1000) * 10**6,
            instrumentation_scope=_SCOPE,
        )


class _Discreet(BatchSpanProcessor):
    """Drops error messages, which libraries record by themselves and which quote arguments."""

    def on_end(self, span: ReadableSpan) -> None:
        if span.status.description or span.events:
            span = ReadableSpan(
                name=span.name,
                context=span.context,
                parent=span.parent,
                resource=span.resource,
                attributes=span.attributes,
                events=[_without_message(event) for event in span.events],
                links=span.links,
                kind=span.kind,
                status=api.Status(span.status.status_code),
                start_time=span.start_time,
                end_time=span.end_time,
                instrumentation_scope=span.instrumentation_scope,
            )
        super().on_end(span)


def _without_message(event: SpanEvent) -> SpanEvent:
    quoting = ("exception.message", "exception.stacktrace")
    kept = {name: value for name, value in (event.attributes or {}).items() if name not in quoting}
    return SpanEvent(event.name, kept, event.timestamp)


def _exporter() -> SpanExporter:
    name = variable("TRACES_EXPORTER") or "otlp"
    if name == "otlp":
        protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL") or variable("EXPORTER_OTLP_PROTOCOL")
        if not (name := _OTLP.get(protocol or "http/protobuf", "")):
            raise RingiError(
                f"Cannot send traces as {protocol!r}. "
                "Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc."
            )
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        advice = f"Set OTEL_TRACES_EXPORTER to otlp, none or one of {sorted(installed.names)}."
        if name == _OTLP["grpc"]:
            advice = "Install opentelemetry-exporter-otlp-proto-grpc, or use http/protobuf."
        raise RingiError(f"Cannot send traces: the exporter {name!r} is not installed. {advice}")
    exporter: SpanExporter = installed[name].load()()
    return exporter


def _context(trace: str, span_id: str | None = None, *, remote: bool = False) -> api.SpanContext:
    _, trace_id, own_id, flags = trace.split("-")
    return api.SpanContext(
        int(trace_id, 16), int(span_id or own_id, 16), remote, api.TraceFlags(int(flags, 16))
    )


def _inside(parent: api.SpanContext) -> context.Context:
    return api.set_span_in_context(api.NonRecordingSpan(parent), context.Context())
