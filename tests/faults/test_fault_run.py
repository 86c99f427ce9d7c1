import pytest
from faults.disks import needs_root
from faults.history import History, Receipt, check_log, check_losses, check_mail
from faults.kinds import SCENES
from faults.run import DUE_ERRORS, Plan, run


@pytest.mark.cluster
@pytest.mark.timeout(600)
@pytest.mark.logs_errors(DUE_ERRORS["cluster"])
def test_no_promise_is_broken_by_any_kind_of_fault(tmp_path):
    summary = run(Plan(seed=1, seconds=0, brief=True), tmp_path)
    assert summary["passed"], str(summary)
    assert summary["faults"].keys() == {kind.__name__ for kind in SCENES["cluster"][1]}
    assert summary["accepted"] > 100
    assert len(summary["replays"]) == 6, "each transport, with requests that were answered and that were not"
    assert summary["answers"]["503 e.p.me.res.net"] and summary["answers"]["503 e.p.me.res.storage.full"]


@pytest.mark.cluster
@pytest.mark.logs_errors("has lost")
def test_the_run_fails_when_acknowledged_publishes_are_dropped(tmp_path):
    summary = run(Plan(seed=1, seconds=3, kinds=(), dropped_publishes=3), tmp_path)
    assert not summary["passed"]
    assert 1 <= summary["violations"]["lost"] <= 6


@pytest.mark.slow
@needs_root
@pytest.mark.logs_errors(DUE_ERRORS["disk"])
def test_no_promise_is_broken_by_a_full_disk_or_a_power_cut(tmp_path):
    summary = run(Plan(seed=1, seconds=0, scene="disk", brief=True), tmp_path)
    assert summary["passed"], str(summary)
    assert summary["faults"].keys() == {"fill_disk", "cut_power"}
    assert summary["answers"]["503 e.p.me.res.storage.full"]


@pytest.mark.slow
@needs_root
@pytest.mark.logs_errors(DUE_ERRORS["damage"])
def test_the_same_power_cut_loses_mail_on_a_server_that_does_not_sync(tmp_path):
    summary = run(Plan(seed=1, seconds=0, scene="control"), tmp_path)
    assert summary["violations"]["lost"], summary


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.logs_errors(DUE_ERRORS["damage"])
def test_a_damaged_store_serves_what_is_left_and_reports_the_rest(tmp_path):
    summary = run(Plan(seed=1, seconds=0, scene="damage", brief=True), tmp_path)
    assert summary["passed"], str(summary)
    assert summary["never_delivered"]


def sound_history(*receipts, **changes):
    sound = {
        "sends": {"ann/1": 1},
        "accepted": {"ann/1": 1},
        "receipts": [Receipt("ann", "id", "ann/1", asked=4), *receipts],
        "ack_sent": {"id": 5},
        "ack_confirmed": {"id": 6},
    }
    return History(**sound | changes)


def broken(findings):
    return [name for name, found in findings.items() if found]


@pytest.mark.parametrize(
    ("history", "finding"),
    [
        (sound_history(Receipt("ann", "id", "ann/1", asked=5.5), found_empty=[("ann", 0, 2)]), []),
        (sound_history(receipts=[]), ["lost"]),
        (sound_history(receipts=[], intercepted={"ann/1"}), []),
        (sound_history(Receipt("bob", "id", "ann/1", asked=4)), ["misdelivered"]),
        (sound_history(Receipt("ann", "id", "ann/1", asked=7)), ["returned_after_ack"]),
        (sound_history(Receipt("ann", "id", "ann/1", asked=7), misled=[(5, 6)]), []),
        (sound_history(Receipt("ann", "other", "ann/1", asked=4)), ["more_ids_than_sends"]),
        (sound_history(found_empty=[("ann", 2, 3)]), ["wrongly_empty"]),
        (sound_history(found_empty=[("ann", 2, 3)], misled=[(1, 2)]), []),
        (sound_history(found_empty=[("ann", 2, 3)], misled=[(0, 1)]), ["wrongly_empty"]),
    ],
)
def test_the_checker_names_each_broken_promise(history, finding):
    assert broken(check_mail(history)) == finding


def event(event_id, kind, **data):
    return {"id": event_id, "type": f"mediator.delivery.{kind}.v1", "data": {"message": "id"} | data}


ACCEPTED, ACKNOWLEDGED = event("1", "accepted"), event("2", "acknowledged")
EXPIRED = event("3", "failed", reason="expired")


@pytest.mark.parametrize(
    ("events", "waiting", "finding"),
    [
        ([ACCEPTED, ACKNOWLEDGED], set(), []),
        ([ACCEPTED], {"id"}, []),
        ([ACCEPTED], set(), ["not_one_outcome"]),
        ([ACCEPTED, ACKNOWLEDGED], {"id"}, ["not_one_outcome"]),
        ([ACCEPTED, EXPIRED], set(), ["wrong_outcome"]),
        ([ACCEPTED, ACKNOWLEDGED, ACKNOWLEDGED], set(), ["not_one_outcome", "repeated_events"]),
        ([ACKNOWLEDGED], set(), ["not_logged_once", "log_totals"]),
    ],
)
def test_the_checker_notices_a_log_that_does_not_add_up(events, waiting, finding):
    assert broken(check_log(sound_history(), events, waiting, ever_stored=1)) == finding


@pytest.mark.parametrize(
    ("events", "waiting", "finding"),
    [
        ([event("3", "failed", reason="lost")], set(), []),
        ([EXPIRED], set(), ["lost_silently"]),
        ([event("3", "failed", reason="lost")], {"id"}, ["wrongly_lost"]),
    ],
)
def test_the_checker_notices_a_loss_that_is_not_reported_truly(events, waiting, finding):
    assert broken(check_losses(sound_history(receipts=[]), events, waiting)) == finding
