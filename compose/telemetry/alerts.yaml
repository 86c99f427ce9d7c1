# Mail that waits is the mediator doing its job, so no rule looks at the depth of a queue.
groups:
  - name: mediator
    rules:
      - alert: MediatorMailboxesStuck
        expr: max(mediator_mailboxes_stuck) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Mailboxes that fetch without acknowledging: {{ $value }}"
          description: Their wallets never send messages-received. The console's mailbox list shows which.

      - alert: MediatorMailAboutToExpire
        expr: max(mediator_mail_expiring) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Messages about to expire: {{ $value }}"
          description: They are removed unless their wallets come online. The console's mailbox list shows whose.

      - alert: MediatorRefusingMail
        expr: >-
          sum by (mediator_reason)
          (rate(mediator_refusals_total{mediator_reason=~"store_full|unavailable|busy|internal"}[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The mediator keeps refusing requests: {{ $labels.mediator_reason }}"
          description: The fault is not the senders'. Run `mediator doctor`, and read the nodes' logs.

      - alert: MediatorLimitsKeepRefusing
        expr: >-
          sum by (mediator_reason)
          (rate(mediator_refusals_total{mediator_reason=~"mailbox_full|rate_limited|too_large"}[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A limit keeps refusing requests: {{ $labels.mediator_reason }}"
          description: Someone is abusing it, or it is too low. Behind a proxy, check TRUSTED_PROXIES.

      # A mail shard begins to refuse its largest mailboxes at one half.
      - alert: MediatorStoreFilling
        expr: >-
          max by (mediator_stream) (mediator_store_fill_ratio{mediator_stream=~"MAIL_.*"}) > 0.4
          or max by (mediator_stream) (mediator_store_fill_ratio) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mediator_stream }} is {{ $value | humanizePercentage }} full"
          description: >-
            Raise STORE_MAX_BYTES for a mail shard, or REGISTRY_MAX_BYTES for the registry.
            WEBHOOKS fills when the receiver is down.

      - alert: MediatorWebhooksLate
        expr: max(mediator_webhooks_lag_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A webhook has waited {{ $value | humanizeDuration }}"
          description: The console lists the attempts and what the receiver answered.

      - alert: MediatorLostNats
        expr: min(mediator_nats_connected) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A node has no connection to NATS
          description: It refuses mail with 503 until it has one again.

      - alert: MediatorSilent
        expr: absent(mediator_mail_depth)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node reports on the store
          description: The nodes, NATS or the collector are down, and the other alerts cannot fire.
