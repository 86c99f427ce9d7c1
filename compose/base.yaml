# What compose.yaml and cluster.yaml extend. Ports and the order of starting are theirs to add, since Compose's
# versions disagree on how to take back what a service has inherited.
x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

services:
  mediator:
    <<: *confined
    build: ..
    restart: unless-stopped
    volumes:
      - keys:/data
    tmpfs: [/tmp]
    # Longer than SHUTDOWN_DELAY_SECONDS and the 15 seconds that open requests get.
    stop_grace_period: 330s
    # For the OTEL_* and *_FILE variables, which are too many to list below.
    env_file:
      - {path: .env, required: false}
    environment:
      LISTEN: 0.0.0.0:8080
      OPERATOR_LISTEN: 0.0.0.0:8081
      OPERATOR_URL: http://127.0.0.1:${CONSOLE_PORT:-8081}
      DATA_DIR: /data
      KEYS_FILE: /data/keys.json
      NATS_NKEY_FILE: /data/nats.nk
      PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:${EDGE_PORT:-8080}}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-http://collector:4318}
      # The stack's own traffic goes to no proxy. Programs differ in which spelling they read first.
      NO_PROXY: &direct collector,127.0.0.1,localhost,${NO_PROXY:-}
      no_proxy: *direct
      # A name without a value takes it from the shell or from .env.
      ACCEPT_TAGLESS_AUTHCRYPT:
      ACCOUNT_MAX_DIDS:
      ENVELOPE_MAX_BYTES:
      EVENTS_MAX_BYTES:
      EVENTS_RETENTION_DAYS:
      HTTPS_PROXY:
      HTTP_PROXY:
      IMPORT_STORE_KEY:
      LABEL:
      LOG_FORMAT:
      LOG_LEVEL:
      MAILBOX_MAX_BYTES:
      MAILBOX_MAX_MESSAGES:
      MAX_REQUESTS:
      MAX_SOCKETS:
      NATS_PREFIX:
      NATS_REPLICAS:
      OPERATOR_TOKEN:
      OUTBOUND_ALLOW:
      OUTBOUND_RATE_LIMIT:
      PUSH_FCM_CREDENTIALS_FILE:
      PUSH_FCM_URL:
      PUSH_PAUSE_SECONDS:
      PUSH_TEXT:
      PUSH_TITLE:
      RATE_LIMIT:
      RATE_LIMIT_EXEMPT:
      REGISTRATION:
      REGISTRATION_ALLOWLIST:
      REGISTRY_MAX_BYTES:
      RETENTION_DAYS:
      SHUTDOWN_DELAY_SECONDS:
      STORE_MAX_BYTES:
      TRUSTED_PROXIES:
      WEBHOOK_EVENTS:
      WEBHOOK_RETRY_SECONDS:
      WEBHOOK_SECRET:
      WEBHOOK_URL:

  nats:
    <<: *confined
    image: nats:2.15.1-alpine
    # With this slack on its timers, in nanoseconds, the server wakes less often while it syncs.
    entrypoint: [sh, -c, 'echo 200000 > /proc/self/timerslack_ns; exec nats-server "$$@"', nats-server]
    user: "10001:10001"
    restart: unless-stopped
    volumes:
      - config:/etc/mediator:ro
      - nats-auth:/etc/nats-auth:ro
    environment:
      # Bounds the server's cache of blocks. docs/performance.md says how to size it.
      GOMEMLIMIT: ${GOMEMLIMIT:-4GiB}
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      start_period: 5m

  # Runs before every start. It is root only to hand new volumes to the user that the others run as.
  setup:
    <<: *confined
    build: ..
    entrypoint: [python, /etc/mediator/nats/prepare.py, /volumes]
    user: "0:0"
    cap_add: [CHOWN, SETGID, SETUID]
    network_mode: none
    working_dir: /
    volumes:
      - config:/etc/mediator:ro
      - keys:/volumes/keys
      - nats-auth:/volumes/nats-auth
    tmpfs: [/data]
