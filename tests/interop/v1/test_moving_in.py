"""Real wallets enrol with a real Credo or ACA-Py mediator, which is then replaced by this one."""

import random

import pytest
from interop.interop_wallets import eventually
from interop.v1.old_mediators import STORE_KEY, AcaPyMediator, Postgres, credo_mediator
from interop.v1.test_acapy import acapy  # noqa: F401
from interop.v1.v1_clients import CREDO_VERSIONS, HERE

from bench.ports import free_port
from support.drizzle import move_to_drizzle
from support.fcm import Fcm
from support.jetstream import stored_mail
from support.old_store import contents_of, counts
from support.proxy import Proxy
from support.v1_agent import read_invitation
from support.waiting import eventually as until

pytestmark = [pytest.mark.interop, pytest.mark.timeout(400)]
pytest_plugins = ["interop.v1.v1_clients"]

BACKLOG = [f"before the move {number}" for number in range(12)]


def bring(node, *arguments, **env):
    done = node.run("import", *arguments, "--yes", IMPORT_STORE_KEY=STORE_KEY, **env)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "Not brought" not in done.stdout
    return done


def check_that_the_old_invitation_enrols(credo, version, invitation, wallet):
    newcomer = credo(version, invitation)
    wallet.meet(newcomer)("welcome")
    eventually(newcomer.received, ["welcome"])


@pytest.mark.parametrize("version", CREDO_VERSIONS)
def test_wallets_of_a_credo_mediator_carry_on(version, credo, make_mediator, tmp_path, cleanup):
    fcm = Fcm(tmp_path)
    cleanup.callback(fcm.close)
    node, folder = make_mediator(**fcm.settings), tmp_path / "old"
    with credo_mediator(version, tmp_path) as old:
        storage = {"type": "sqlite", "config": {"path": str(folder / "sqlite.db")}}
        invitations = old.start(storage=storage, port=node.port)
        wallet, contact = credo(version, invitations["short"]), credo(version, invitations["legacy"])
        old.setDevice(token="the-old-token")
        connection = contact.accept(invitation=wallet.invite())
        until(wallet.contacts)
        wallet.close()
        until(lambda: old.sockets() == 1)
        contact.send(connection=connection, texts=BACKLOG)
        eventually(old.queued, len(BACKLOG))
        contact.close()
    # The old mediator was killed, so its latest records are in SQLite's side file only.
    before = contents_of(folder)
    assert before["sqlite.db-wal"]

    found = counts(bring(node, f"sqlite://{folder}/sqlite.db").stdout)
    assert contents_of(folder) == before
    assert found["Old addresses"] == f"{node.url}, ws://127.0.0.1:{node.port}"
    assert (found["with mediation"], found["Queued messages"], found["Push tokens"]) == ("2", "12", "1")

    node.start()
    contact.start().send(connection=connection, texts=["after the move"])
    until(lambda: fcm.to("the-old-token"))
    wallet.start()
    eventually(wallet.received, [*BACKLOG, "after the move"])
    wallet.send(connection=wallet.contacts()[0], texts=["a reply"])
    eventually(contact.received, ["a reply"])
    assert (wallet.grants(), contact.grants()) == (1, 1)
    for invitation in invitations.values():
        check_that_the_old_invitation_enrols(credo, version, invitation, wallet)


def enrol_agent(agent, invitation):
    """ACA-Py takes an invitation with one service only. Gives its own invitation, which is routed."""
    invitation = read_invitation(invitation)
    invitation["services"] = invitation["services"][:1]
    connection = agent.start().call("/out-of-band/receive-invitation", invitation)["connection_id"]
    until(lambda: agent.call(f"/connections/{connection}")["state"] == "active")
    agent.call(f"/mediation/request/{connection}", {})
    return until(agent.grants)[0]


def meet_agent(agent, grant, wallet):
    def routed():
        return len(agent.call("/mediation/keylists?role=client")["results"])

    request = {"handshake_protocols": ["didexchange/1.1"], "mediation_id": grant["mediation_id"]}
    before, invitation = routed(), agent.call("/out-of-band/create-invitation", request)
    until(lambda: routed() > before)
    connection = wallet.accept(invitation=invitation["invitation_url"])
    until(
        lambda: agent.call(f"/connections?state=active&invitation_msg_id={invitation['invi_msg_id']}")[
            "results"
        ]
    )
    return connection


def test_wallets_and_agents_of_an_acapy_mediator_carry_on(acapy, credo, make_mediator, tmp_path, cleanup):  # noqa: F811
    node = make_mediator(OUTBOUND_ALLOW="127.0.0.1/32")
    old, proxy = AcaPyMediator(tmp_path / "old", ""), Proxy(free_port())
    cleanup.callback(proxy.close)
    cleanup.callback(old.stop)
    old.start(node.port, proxy)
    invitation = old.invite("didexchange/1.1")
    wallet, contact = credo("0.6", invitation), credo("0.5", invitation)
    to_wallet = contact.accept(invitation=wallet.invite())
    until(wallet.contacts)
    grant = enrol_agent(acapy, old.invite("didexchange/1.0"))
    to_agent = meet_agent(acapy, grant, wallet)
    wallet.close()
    contact.close()
    with_device = old.grants()[0]["connection_id"]
    old.stop()
    old.add_device(with_device, "the-old-token")
    folder = old.folder / "wallet/agent"
    before = contents_of(folder)

    node.start()
    found = counts(bring(node, str(folder)).stdout)
    assert contents_of(folder) == before
    assert (found["with mediation"], found["posted to"], found["Push tokens"]) == ("3", "1", "1")
    proxy.target_port = node.port

    contact.start().send(connection=to_wallet, texts=["after the move"])
    wallet.start()
    eventually(wallet.received, ["after the move"])
    wallet.send(connection=to_agent, texts=["posted"])
    eventually(lambda: acapy.texts, ["posted"])
    # A new contact needs a keylist update, whose reply is posted too.
    contact.send(connection=meet_agent(acapy, grant, contact), texts=["from a new contact"])
    eventually(lambda: acapy.texts, ["posted", "from a new contact"])
    assert (wallet.grants(), contact.grants(), len(acapy.grants())) == (1, 1, 1)
    check_that_the_old_invitation_enrols(credo, "0.6", invitation, wallet)


def test_a_store_in_postgresql_is_read_by_a_user_who_cannot_write(credo, make_mediator, tmp_path, cleanup):
    postgres, node = cleanup.enter_context(Postgres().running()), make_mediator()
    host = f"127.0.0.1:{postgres.port}"
    with credo_mediator("0.6", tmp_path) as old:
        credentials = {"account": "postgres", "password": postgres.PASSWORD}
        storage = {"type": "postgres", "config": {"host": host}, "credentials": credentials}
        invitation = old.start(storage=storage, port=node.port)["oob"]
        wallet, contact = credo("0.6", invitation), credo("0.6", invitation)
        send = contact.meet(wallet)
        wallet.close()
        until(lambda: old.sockets() == 1)
        send(*BACKLOG)
        eventually(old.queued, len(BACKLOG))
        contact.close()
    password = "hush@hush/#?"
    postgres.execute("wallet", f"CREATE USER reader PASSWORD '{password}'; GRANT pg_read_all_data TO reader")

    wrong = node.run("import", f"postgres://reader:hush@{host}/wallet", IMPORT_STORE_KEY=STORE_KEY)
    assert wrong.returncode == 1 and "password authentication failed" in wrong.stderr
    uri = f"postgresql://reader:{password}@{host}/wallet"
    assert "add ?schema=" in node.run("import", uri, IMPORT_STORE_KEY=STORE_KEY).stderr
    done = bring(node, f"{uri}?schema=postgres")
    assert "hush" not in wrong.stdout + wrong.stderr + done.stdout + done.stderr

    node.start()
    wallet.start()
    eventually(wallet.received, BACKLOG)
    until(lambda: stored_mail(node.nats_url) == 0)
    again = bring(
        node, f"postgres://reader@{host}/wallet?sslmode=prefer&schema=postgres", PGPASSWORD=password
    )
    assert "accounts 0, routed keys 0, messages 0" in again.stdout


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
def test_wallets_in_drizzle_carry_on_with_their_mail_from_the_postgresql_queue(
    dialect, credo, make_mediator, tmp_path, cleanup
):
    """Real Credo wrote the keys and the records, and the real queue its mail. `move_to_drizzle` wrote the tables."""
    assert (HERE.parent / "moving/node_modules/.installed").exists(), "Run `make -C tests/interop/moving`"
    fcm = Fcm(tmp_path)
    cleanup.callback(fcm.close)
    fcm.add_project("second")
    fcm.project_of["the-old-token"] = "second"
    node, askar = make_mediator(**fcm.settings), tmp_path / "old/sqlite.db"
    # The queue takes no port, so this server gets a loopback address of its own.
    host = "127.{}.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 3))
    postgres = cleanup.enter_context(Postgres(host, 5432).running())
    postgres.execute("postgres", "CREATE USER mediator PASSWORD 'hush' CREATEDB")
    postgres.execute("postgres", "CREATE DATABASE mediator OWNER mediator")
    with credo_mediator("0.6", tmp_path) as old:
        invitation = old.start(
            storage={"type": "sqlite", "config": {"path": str(askar)}},
            port=node.port,
            postgresQueue={
                "postgresUser": "mediator",
                "postgresPassword": "hush",
                "postgresHost": host,
                "postgresDatabaseName": "queue",
            },
        )["short"]
        wallet, contact = credo("0.6", invitation), credo("0.6", invitation)
        old.setDevice(token="the-old-token", project="second")
        connection = contact.accept(invitation=wallet.invite())
        until(wallet.contacts)
        wallet.close()
        until(lambda: old.sockets() == 1)
        contact.send(connection=connection, texts=BACKLOG)
        eventually(lambda: postgres.execute("queue", "SELECT count(*) FROM queued_message"), "12")
        contact.close()
    # As when the oldest was handed to a wallet that never acknowledged it.
    postgres.execute(
        "queue",
        "UPDATE queued_message SET state = 'sending' WHERE created_at = (SELECT min(created_at) FROM queued_message)",
    )
    server = f"postgres://mediator:hush@{host}"
    drizzle = f"{server}/mediator" if dialect == "postgres" else tmp_path / "drizzle.db"
    move_to_drizzle(askar, STORE_KEY, drizzle)
    postgres.execute("postgres", "CREATE USER reader PASSWORD 'hush@/#'; GRANT pg_read_all_data TO reader")
    arguments = (
        askar,
        "--drizzle",
        drizzle,
        "--queue",
        f"postgresql://reader:hush@/#@{host}/queue",
    )

    done = bring(node, *arguments)
    found = counts(done.stdout)
    assert (found["with mediation"], found["Queued messages"], found["Push tokens"]) == ("2", "12", "1")
    assert "hush" not in done.stdout + done.stderr
    node.start()
    until(lambda: fcm.to("the-old-token"))
    assert [push.project for push in fcm.pushes] == ["second"]
    contact.start().send(connection=connection, texts=["after the move"])
    wallet.start()
    eventually(wallet.received, [*BACKLOG, "after the move"])
    assert (wallet.grants(), contact.grants()) == (1, 1)
    check_that_the_old_invitation_enrols(credo, "0.6", invitation, wallet)
    assert "accounts 0, routed keys 0, messages 0" in bring(node, *arguments).stdout
