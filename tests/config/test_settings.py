import os
from pathlib import Path

import pytest

from bridge.errors import SetupError
from mediator.config.env_file import load_env_file
from mediator.config.page import render
from mediator.config.settings import load_settings
from support.node import clean_environment


@pytest.fixture
def settings_from(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", clean_environment())

    def load(text, encoding="utf-8"):
        (tmp_path / ".env").write_bytes(text.encode(encoding))
        load_env_file(tmp_path / ".env")
        return load_settings()

    return load


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("ENVELOPE_MAX_BYTES=2MiB", 2 * 2**20),
        ("ENVELOPE_MAX_BYTES = 2 mb  # for photos", 2_000_000),
        ('export ENVELOPE_MAX_BYTES=" 1_048_576 "', 2**20),
        ("\ufeffRETENTION_DAYS=0.5\r\n", 0.5),
        ("retention_days='7'", 7),
        ("RETENTION_DAYS=", 14),
        ("LISTEN=9000", ("127.0.0.1", 9000)),
        ("LISTEN=:9000", ("0.0.0.0", 9000)),
        ("LISTEN=[::1]:9000", ("::1", 9000)),
        ("LISTEN=http://localhost:9000/", ("localhost", 9000)),
        ("PUBLIC_URL=HTTPS://Mediator.Example/", "https://mediator.example"),
        ("NATS_URL=a:4222, tls://u:p$x@b,", ("nats://a:4222", "tls://u:p$x@b")),
        ("LOG_LEVEL=DEBUG", "debug"),
        ("ACCEPT_TAGLESS_AUTHCRYPT=No", False),
        ("TRUSTED_PROXIES=10.0.0.1, 172.16.0.9/12", ("10.0.0.1/32", "172.16.0.0/12")),
        ("RATE_LIMIT_EXEMPT=10.0.0.9/8, 2001:db8::1", ("10.0.0.0/8", "2001:db8::1/128")),
        ("WEBHOOK_EVENTS=waiting, mediator.delivery.failed.v1", ("delivery.waiting", "delivery.failed")),
    ],
)
def test_settings_as_people_type_them(settings_from, line, value):
    name = line.partition("=")[0].split()[-1].lstrip("\ufeff").lower()
    assert getattr(settings_from(line), name) == value


@pytest.mark.parametrize(
    "line",
    [
        "ENVELOPE_MAX_BYTES=1,048,576",
        "ENVELOPE_MAX_BYTES=1.048.576",
        "MAILBOX_MAX_BYTES=65.536",
        "ENVELOPE_MAX_BYTES=-1",
        "RETENTION_DAYS=0",
        "RETENTION_DAYS=0,5",
        "RETENTION_DAYS=nan",
        "MAILBOX_MAX_MESSAGES=1.000",
        "STORE_MAX_BYTES=2MiB",
        "LISTEN=localhost",
        "LISTEN=127.0.0.1:99999",
        "PUBLIC_URL=mediator.example",
        "PUBLIC_URL=https://mediator.example/?a=b",
        "NATS_URL=http://user:hunter2@host",
        "NATS_PREFIX=a.b",
        "RATE_LIMIT_EXEMPT=issuer.example",
        "NATS_CREDS_FILE=missing.creds",
        "REGISTRATION=allowlist",
        "REGISTRATION_ALLOWLIST=did:example:a",
        "OPERATOR_TOKEN=hunter2",
        "WEBHOOK_EVENTS=everything",
        "RETENTION_DAY=3",
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(settings_from, line):
    with pytest.raises(SetupError, match=line.partition("=")[0]) as refusal:
        settings_from(line)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "encoding"), [("A=1\nRETENTION_DAYS: 3", "utf-8"), ("RETENTION_DAYS=3", "utf-16")]
)
def test_a_file_that_cannot_be_read_is_not_passed_over(settings_from, text, encoding):
    with pytest.raises(SetupError, match=r"\.env"):
        settings_from(text, encoding)


def test_the_environment_wins_and_other_variables_pass_through(settings_from):
    os.environ["RETENTION_DAYS"] = "3"
    assert settings_from("RETENTION_DAYS=5\nOTEL_SERVICE_NAME=mine").retention_days == 3
    assert os.environ["OTEL_SERVICE_NAME"] == "mine"


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "settings.md").read_text() == render(), "run `make docs`"
