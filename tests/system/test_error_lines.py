"""The suite's own guard: an error line of a node fails the test that did not expect it."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

from support.jetstream import with_nats
from support.waiting import eventually


def garble(node, subject, complaint):
    def complains():
        with_nats(node.nats_url, lambda client: client.publish(subject, b"junk"))
        return complaint in node.log

    eventually(complains)


@pytest.mark.logs_errors("another error")
def test_surprised(mediator):
    garble(mediator, "mediator.under-way", "under-way failed")


def test_quiet(mediator):
    assert mediator.is_ready()


@pytest.mark.logs_errors("presence.report failed")
def test_prepared(mediator):
    garble(mediator, "mediator.presence.report", "presence.report failed")
"""


@pytest.mark.long
def test_an_error_line_fails_only_the_test_that_did_not_expect_it(tmp_path, pytestconfig):
    (tmp_path / "test_inner.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text((Path(__file__).parents[1] / "conftest.py").read_text())
    options = ["-c", pytestconfig.inipath, "--confcutdir", tmp_path, "--basetemp", tmp_path / "inner"]
    command = [sys.executable, "-m", "pytest", *options, "-p", "no:cacheprovider", tmp_path / "test_inner.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "3 passed, 1 error" in done.stdout, done.stdout
    assert "ERROR at teardown of test_surprised" in done.stdout
    assert "error bridge.link.faults: reading a notice on mediator.under-way failed" in done.stdout
