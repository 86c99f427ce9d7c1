"""Every way to sign in to NATS, and what is said when it goes wrong."""

import logging
import re
import time

import nkeys
import pytest

from bridge.errors import SetupError, Unavailable
from bridge.link.connection import Link
from support.agent import Agent
from support.nats_secrets import Authority, Nkey, Operator
from support.site import until
from support.waiting import eventually

PASSWORD = "c0rrect/h@rse, battery"
ENCODED = "c0rrect%2Fh%40rse%2C%20battery"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "ours")


def with_secret(url, secret):
    return url.replace("://", f"://{secret}@")


async def test_user_and_password(site):
    url = site.server(authorization={"user": "m", "password": PASSWORD}).url
    await site.carries_mail(url, nats_user="m", nats_password=PASSWORD)
    await site.carries_mail(with_secret(url, f"m:{ENCODED}"), nats_prefix="in-url")
    assert "Check NATS_USER and NATS_PASSWORD" in await site.refusal(url, nats_user="m", nats_password="no")
    assert "Set NATS_CREDS_FILE" in await site.refusal(url)
    refusal = await site.refusal(with_secret(url, "m:hunter2"))
    assert "those in NATS_URL" in refusal
    assert "hunter2" not in refusal


async def test_token(site):
    url = site.server(authorization={"token": PASSWORD}).url
    await site.carries_mail(url, nats_token=PASSWORD)
    await site.carries_mail(with_secret(url, ENCODED), nats_prefix="in-url")
    assert "Check NATS_TOKEN" in await site.refusal(url, nats_token="no")


@pytest.mark.parametrize("secret", ["hunter2/x", "hunter2?x", "hunter2#x", "m:hunter2/x", "m:hunter2,x"])
def test_a_secret_that_would_be_read_as_the_host_is_refused_unseen(site, secret):
    with pytest.raises(SetupError, match="percent-encode") as caught:
        site.settings(f"nats://{secret}@127.0.0.1:1")
    assert "hunter2" not in str(caught.value)


async def test_nkey(site, tmp_path):
    user, file = Nkey(), tmp_path / "user.nk"
    url = site.server(authorization={"users": [{"nkey": user.public}]}).url
    file.write_text(f"\ufeff{user.seed}\r\n{user.public}\r\n")
    await site.carries_mail(url, nats_nkey_file=file)
    mistyped = user.seed[:20] + ("A" if user.seed[20] != "A" else "B") + user.seed[21:]
    for text, cause in (
        (Nkey().seed, "Check NATS_NKEY_FILE"),
        (user.public, "NATS_NKEY_FILE holds no user seed"),
        (Nkey(nkeys.PREFIX_BYTE_ACCOUNT).seed, "NATS_NKEY_FILE holds no user seed"),
        (user.seed[:-3], "NATS_NKEY_FILE holds no user seed"),
        (mistyped, "NATS_NKEY_FILE holds a damaged seed"),
    ):
        file.write_text(text)
        refusal = await site.refusal(url, nats_nkey_file=file)
        assert cause in refusal
        assert text[:16] not in refusal


async def test_credentials_file(site, tmp_path):
    operator, file = Operator(), tmp_path / "user.creds"
    url = site.server(**operator.config).url
    good = operator.creds(file).read_text()
    await site.carries_mail(url, nats_creds_file=file)
    file.write_bytes(good.replace("\n", "\r\n").encode())
    await site.carries_mail(url, nats_creds_file=file, nats_prefix="windows")
    for text, cause in (
        ("", "holds no user JWT"),
        (Nkey().seed, "belongs in NATS_NKEY_FILE"),
        (good.partition("-----BEGIN USER")[0], "holds no user seed"),
        (Operator().creds(file).read_text(), "Check NATS_CREDS_FILE"),
        (operator.creds(file, exp=int(time.time()) - 30).read_text(), "may have expired"),
    ):
        file.write_text(text)
        assert cause in await site.refusal(url, nats_creds_file=file)


async def test_a_renewed_credentials_file_is_taken_up_without_a_restart(site, tmp_path, caplog):
    operator, file = Operator(), tmp_path / "user.creds"
    server = site.server(**operator.config)
    async with site.store(server.url, nats_creds_file=operator.creds(file)) as store:
        file.unlink()
        server.kill()

        async def complained():
            return any(r.levelno == logging.ERROR and "NATS_CREDS_FILE" in r.message for r in caplog.records)

        await until(complained)
        server.start()
        operator.creds(file)

        async def ready():
            return await store.why_not_ready() is None

        await until(ready)


@pytest.mark.long
async def test_tls(site, authority, tmp_path):
    server = site.server(tls=authority.server_tls())
    url = server.url.replace("nats:", "tls:")
    await site.carries_mail(url, nats_tls_ca_file=authority.file)
    await site.carries_mail(server.url, nats_tls_ca_file=authority.file, nats_prefix="upgraded")
    for given in ({}, {"nats_tls_ca_file": Authority(tmp_path, "other").file}):
        assert re.search("certificate is not trusted.*NATS_TLS_CA_FILE", await site.refusal(url, **given))
    first = {"nats_tls_ca_file": authority.file, "nats_tls_first": True}
    assert "Unset NATS_TLS_FIRST" in await site.refusal(url, **first)
    assert "NATS_TLS_CA_FILE: not usable" in await site.refusal(url, nats_tls_ca_file=site.keys_file)


async def test_a_certificate_for_another_host(site, authority):
    url = site.server(tls=authority.server_tls("127.0.0.2")).url
    assert "mismatch" in await site.refusal(url, nats_tls_ca_file=authority.file)


async def test_mutual_tls(site, authority, tmp_path):
    url = site.server(tls=authority.server_tls(verify=True, ca_file=authority.file)).url
    trusting = {"nats_tls_ca_file": authority.file}
    cert, key = authority.issue("mediator")
    await site.carries_mail(url, **trusting, nats_tls_cert_file=cert, nats_tls_key_file=key)
    other_cert, other_key = Authority(tmp_path, "other").issue("mediator")
    for given in ({}, {"nats_tls_cert_file": other_cert, "nats_tls_key_file": other_key}):
        assert "client certificate" in await site.refusal(url, **trusting, **given)
    mixed = await site.refusal(url, **trusting, nats_tls_cert_file=cert, nats_tls_key_file=other_key)
    assert "NATS_TLS_CERT_FILE and NATS_TLS_KEY_FILE" in mixed


async def test_handshake_first(site, authority):
    url = site.server(tls=authority.server_tls(handshake_first=True, timeout=10)).url
    await site.carries_mail(url, nats_tls_ca_file=authority.file, nats_tls_first=True)
    with pytest.raises(Unavailable, match="NATS_TLS_FIRST=true"):
        await Link(site.settings(url, nats_tls_ca_file=authority.file).nats_options()).connect()


async def test_tls_never_falls_back_to_plaintext(site, authority):
    server = site.server(authorization={"token": "secret"}, trace=True)
    for url, given in (
        (server.url.replace("nats:", "tls:"), {}),
        (server.url, {"nats_tls_ca_file": authority.file}),
        (f"tls://127.0.0.1:1,127.0.0.1:{server.port}", {}),
    ):
        assert "the server offers none" in await site.refusal(url, nats_token="secret", **given)
    assert "CONNECT" not in server.log
    async with site.link(server.url, nats_token="secret"):
        assert "CONNECT" in server.log


async def test_tls_is_used_where_the_server_only_offers_it(site, authority):
    server = site.server(tls=authority.server_tls(), allow_non_tls=True, debug=True)
    await site.carries_mail(server.url, nats_tls_ca_file=authority.file)
    assert "TLS handshake complete" in server.log


async def test_a_server_that_is_down_does_not_hide_the_others(site):
    await site.carries_mail(f"127.0.0.1:1, {site.server().url}")


@pytest.mark.long
@pytest.mark.logs_errors("the server refused the credentials")
def test_credentials_reach_no_output_at_debug_level(site, authority, make_mediator, tmp_path):
    operator = Operator()
    server = site.server(**operator.config, tls=authority.server_tls())
    creds = operator.creds(tmp_path / "user.creds")
    node = make_mediator(
        LOG_LEVEL="debug",
        NATS_URL=with_secret(server.url, "url-user:url-secret"),
        NATS_CREDS_FILE=creds,
        NATS_USER="name-secret",
        NATS_PASSWORD="password-secret",
        NATS_TOKEN="token-secret",
        NATS_TLS_CA_FILE=authority.file,
    ).start()
    Agent.enrolled(node).receive_mail("one")
    examined = node.run("doctor", "--json")
    server.kill()
    server.config |= Operator().config
    server.start()
    eventually(lambda: "refused the credentials" in node.log)
    node.stop()
    refused = node.run("serve")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "refused the credentials" in refused.stderr
    assert "Signed in" in examined.stdout
    output = node.log + examined.stdout + examined.stderr + refused.stdout + refused.stderr
    for secret in ("-secret", "url-user", *re.findall(r"[\w-]{30,}", creds.read_text())):
        assert secret not in output
