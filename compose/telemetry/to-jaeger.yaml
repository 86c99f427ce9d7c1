# Merged over otel-config.yaml: traces also go to Jaeger, after the same allow-list.
exporters:
  debug:
    # Out of reach of the sampling below.
    use_internal_logger: false
  otlp_http/jaeger_if_running:
    # The dot keeps a search domain from finding someone else's Jaeger while this one is off.
    endpoint: http://jaeger.:4318
    retry_on_failure:
      enabled: false

service:
  pipelines:
    traces:
      exporters: [debug, otlp_http/jaeger_if_running]
  telemetry:
    logs:
      # Without the profile there is no Jaeger, which is worth one line an hour and not one per batch.
      disable_stacktrace: true
      sampling: {enabled: true, tick: 1h, initial: 1, thereafter: 10000}
