# promtool test rules tests/deployment/alert_cases.yaml
rule_files:
  - ../../compose/telemetry/alerts.yaml

tests:
  - name: a deep queue, strangers' mistakes and one short outage raise nothing
    interval: 1m
    input_series:
      - {series: mediator_mail_depth, values: 1000+1000x60}
      - {series: mediator_mailboxes_stuck, values: 0x60}
      - {series: mediator_mail_expiring, values: 0x60}
      - {series: mediator_webhooks_lag_seconds, values: 60x60}
      - {series: mediator_nats_connected, values: 1x9 0 0 1x48}
      - {series: 'mediator_store_fill_ratio{mediator_stream="MAIL_0"}', values: 0.3x60}
      - {series: 'mediator_store_fill_ratio{mediator_stream="REGISTRY"}', values: 0.7x60}
      - {series: 'mediator_refusals_total{mediator_reason="malformed"}', values: 0+100x60}
      - {series: 'mediator_refusals_total{mediator_reason="unavailable"}', values: 1x9 50x50}
      - {series: 'mediator_refusals_total{mediator_reason="rate_limited"}', values: 1x9 50x50}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

  - name: each lasting fault raises its alert
    interval: 1m
    input_series:
      - {series: mediator_mail_depth, values: 10x40}
      - {series: mediator_mailboxes_stuck, values: 2x40}
      - {series: mediator_mail_expiring, values: 3x40}
      - {series: mediator_webhooks_lag_seconds, values: 0+60x40}
      - {series: 'mediator_nats_connected{instance="a"}', values: 1x40}
      - {series: 'mediator_nats_connected{instance="b"}', values: 0x40}
      - {series: 'mediator_store_fill_ratio{mediator_stream="MAIL_3"}', values: 0.45x40}
      - {series: 'mediator_store_fill_ratio{mediator_stream="REGISTRY"}', values: 0.9x40}
      - {series: 'mediator_refusals_total{mediator_reason="store_full"}', values: 0+1x40}
      - {series: 'mediator_refusals_total{mediator_reason="mailbox_full"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="MediatorMailboxesStuck"}', value: 1}
          - {labels: '{alertname="MediatorMailAboutToExpire"}', value: 1}
          - {labels: '{alertname="MediatorRefusingMail"}', value: 1}
          - {labels: '{alertname="MediatorLimitsKeepRefusing"}', value: 1}
          - {labels: '{alertname="MediatorStoreFilling"}', value: 2}
          - {labels: '{alertname="MediatorWebhooksLate"}', value: 1}
          - {labels: '{alertname="MediatorLostNats"}', value: 1}

  - name: silence raises an alert, and a change of bookkeeper does not
    interval: 1m
    input_series:
      - {series: 'mediator_mail_depth{instance="a"}', values: 0x9 stale}
      - {series: 'mediator_mail_depth{instance="b"}', values: _x12 0x8 stale}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MediatorSilent"}', value: 1}
