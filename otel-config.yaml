# An OpenTelemetry Collector pipeline for the mediator.
#
# It needs the contrib distribution (otel/opentelemetry-collector-contrib): the core one has no
# `transform` processor. It is tested with version 0.165.0.
#
# It listens on every interface and asks for no credentials, as suits a container on a private
# network. Anywhere else, put 127.0.0.1 in place of 0.0.0.0.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 256
    spike_limit_mib: 64

  # A second line of defence. Each list equals the one in mediator/telemetry/attributes.py.
  # Resource attributes pass: they come from the operator's own environment.
  transform/allow_list:
    # Data that cannot be filtered is dropped, not let through.
    error_mode: propagate
    trace_statements:
      - statements:
          - >-
            keep_keys(span.attributes,
            ["error.type", "mediator.delivery.mode", "mediator.event", "mediator.mailbox.id",
            "mediator.message.size_bucket", "mediator.outcome", "mediator.reason", "mediator.request.status",
            "mediator.request.type", "mediator.server", "mediator.stream", "messaging.batch.message_count",
            "messaging.destination.name", "messaging.destination.template", "messaging.message.id",
            "messaging.operation.name", "messaging.operation.type", "messaging.system"])
      # The mediator makes no span events. They are where an SDK would put exception text.
      - statements:
          - delete_matching_keys(spanevent.attributes, ".*")
    metric_statements:
      - statements:
          - >-
            keep_keys(datapoint.attributes,
            ["error.type", "mediator.delivery.mode", "mediator.event", "mediator.mailbox.id",
            "mediator.message.size_bucket", "mediator.outcome", "mediator.reason", "mediator.request.status",
            "mediator.request.type", "mediator.server", "mediator.stream", "messaging.batch.message_count",
            "messaging.destination.name", "messaging.destination.template", "messaging.message.id",
            "messaging.operation.name", "messaging.operation.type", "messaging.system"])
    log_statements:
      - statements:
          - >-
            keep_keys(log.attributes,
            ["error.type", "mediator.delivery.mode", "mediator.event", "mediator.mailbox.id",
            "mediator.message.size_bucket", "mediator.outcome", "mediator.reason", "mediator.request.status",
            "mediator.request.type", "mediator.server", "mediator.stream", "messaging.batch.message_count",
            "messaging.destination.name", "messaging.destination.template", "messaging.message.id",
            "messaging.operation.name", "messaging.operation.type", "messaging.system"])

  batch: {}

exporters:
  prometheus:
    endpoint: 0.0.0.0:8889
    # How long the last values of a process that has stopped reporting are repeated.
    metric_expiration: 2m
  # Prints one line per batch. Add the exporter of your own backend beside it.
  debug:
    verbosity: basic

extensions:
  health_check:
    endpoint: 0.0.0.0:13133

service:
  extensions: [health_check]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform/allow_list, batch]
      exporters: [debug]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, transform/allow_list, batch]
      exporters: [prometheus]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, transform/allow_list, batch]
      exporters: [debug]
