"""Servers on loopback that take webhooks and OTLP, and keep what they were sent."""

import gzip
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bench.ports import free_port

SECRET = "whsec_" + "c2VjcmV0" * 4
_SERVICES = {"traces": "trace.v1.Trace", "metrics": "metrics.v1.Metrics", "logs": "logs.v1.Logs"}
_REQUESTS = {
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
}


@dataclass
class Post:
    path: str
    headers: dict
    body: bytes
    status: int = 0

    @property
    def event(self):
        return json.loads(self.body)


class HttpReceiver:
    """`answer` gives the status for a post. With `listening=False` its port refuses connections until `start`."""

    def __init__(self, answer=lambda post: 200, listening=True):
        self.answer, self.posts, self.port, self._server = answer, [], free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        if listening:
            self.start()

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                post = Post(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
                receiver.posts.append(post)
                post.status = receiver.answer(post)
                with suppress(OSError):
                    self.send_response(post.status)
                    self.send_header("Location", "/elsewhere")
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    @property
    def settings(self):
        return {"WEBHOOK_URL": f"{self.url}/hook", "WEBHOOK_SECRET": SECRET}

    def taken(self):
        return [post.event for post in self.posts if post.status == 200]


def attributes_of(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}


class Collector:
    def __init__(self, protocol="http/protobuf"):
        self.protocol, self.exports = protocol, []
        if protocol == "grpc":
            self._serve_grpc()
        else:
            receiver = HttpReceiver(self._take)
            self.url, self.close = receiver.url, receiver.close

    def _take(self, post):
        body = gzip.decompress(post.body) if post.headers.get("content-encoding") == "gzip" else post.body
        self.exports.append((post.path.removeprefix("/v1/"), post.headers, body))
        return 200

    # Other tests fork this process, and gRPC's fork handlers would run for them all.
    @patch.dict(os.environ, GRPC_ENABLE_FORK_SUPPORT="0")
    def _serve_grpc(self):
        import grpc

        def service(signal):
            def export(body, context):
                self.exports.append((signal, dict(context.invocation_metadata()), body))
                return b""

            name = f"opentelemetry.proto.collector.{_SERVICES[signal]}Service"
            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            return grpc.method_handlers_generic_handler(name, methods)

        server = grpc.server(ThreadPoolExecutor(4), list(map(service, _SERVICES)))
        self.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.close = lambda: server.stop(0).wait()

    @property
    def settings(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
            "OTEL_METRIC_EXPORT_INTERVAL": 250,
            "OTEL_BSP_SCHEDULE_DELAY": 100,
            "OTEL_BLRP_SCHEDULE_DELAY": 100,
        }

    def _parsed(self, signal):
        return [_REQUESTS[signal].FromString(body) for kind, _, body in list(self.exports) if kind == signal]

    def spans(self, operation="", mailbox=""):
        return [
            span
            for export in self._parsed("traces")
            for resource in export.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if span.name.startswith(operation)
            and attributes_of(span)["mediator.mailbox.id"].startswith(mailbox)
        ]

    def logs(self):
        return [
            record
            for export in self._parsed("logs")
            for resource in export.resource_logs
            for scope in resource.scope_logs
            for record in scope.log_records
        ]

    def processes(self):
        """The latest metrics of each process, by its instance id and their names."""
        return {
            attributes_of(resource.resource)["service.instance.id"]: {
                metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics
            }
            for export in self._parsed("metrics")
            for resource in export.resource_metrics
        }

    def points(self, name):
        found = (metrics[name] for metrics in self.processes().values() if name in metrics)
        return [point for metric in found for point in getattr(metric, metric.WhichOneof("data")).data_points]

    def value(self, name, **labels):
        """The sum over processes of `mediator.<name>`, or None if none reports it. Labels go by their last word."""
        values = [
            point.as_int or point.as_double
            for point in self.points(f"mediator.{name}")
            if labels.items() <= {k.rpartition(".")[2]: v for k, v in attributes_of(point).items()}.items()
        ]
        return sum(values) if values else None
