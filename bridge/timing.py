"""The times that depend on each other, in seconds, with their relations. A time that stands alone is beside its user.

Read them as `timing.NAME` when they are needed, so that a test can shorten one.
"""

# What nats-server does. Replicas elect another leader after this much silence, at the earliest.
ELECTION_SECONDS = 4.0
LONGEST_ELECTION_SECONDS = 9.0
HEARTBEAT_SECONDS = 1.0

# A request to NATS, and a pull that waits within one.
REQUEST_SECONDS = 3.0
PULL_WAIT_SECONDS = 2.0
assert PULL_WAIT_SECONDS < REQUEST_SECONDS
# While slow answers keep coming, as when a large store has just started, a request may wait this much longer.
SLOW_ANSWER_SECONDS = 1.0
QUEUED_SECONDS = 6.0
assert SLOW_ANSWER_SECONDS < REQUEST_SECONDS

# A leader must have heard from a majority within MAJORITY_HEARD_SECONDS. It is then trusted for LEADS_SECONDS more,
# which ends before another can be elected.
MAJORITY_HEARD_SECONDS = 2.5
LEADS_SECONDS = 1.0
assert MAJORITY_HEARD_SECONDS + LEADS_SECONDS < ELECTION_SECONDS
# How long a write waits for a new leader to become known. An election is an outage, and is not waited for.
NEW_LEADER_SECONDS = 0.5
assert NEW_LEADER_SECONDS < REQUEST_SECONDS
# A follower that holds a write applies it at the next heartbeat. With a quicker disk, it is ahead of its leader.
FOLLOWER_LAG_SECONDS = 2.0
LEADER_LAG_SECONDS = 2.0
assert min(FOLLOWER_LAG_SECONDS, LEADER_LAG_SECONDS) > HEARTBEAT_SECONDS
# A node leaves a server through which JetStream does not answer, and much later calls the store broken.
STRANDED_SECONDS = 10.0
JETSTREAM_SILENCE_SECONDS = 30.0
assert REQUEST_SECONDS + QUEUED_SECONDS < STRANDED_SECONDS
assert LONGEST_ELECTION_SECONDS < STRANDED_SECONDS < JETSTREAM_SILENCE_SECONDS / 2

# The server drops an idle consumer. Before that, a drain may have idled, and its consumer then waited as a spare.
CONSUMER_IDLE_SECONDS = 30
DRAIN_IDLE_SECONDS = 15
SPARE_SECONDS = 10
assert DRAIN_IDLE_SECONDS + SPARE_SECONDS + REQUEST_SECONDS < CONSUMER_IDLE_SECONDS

# A process tells the bookkeeper at once that it has stored something. While it keeps storing, it tells ever less often,
# so that one round of the books serves many messages.
DOORBELL_SECONDS = 0.1
LONGEST_DOORBELL_SECONDS = 1.0
assert DOORBELL_SECONDS < LONGEST_DOORBELL_SECONDS <= HEARTBEAT_SECONDS

# A holder confirms its duty as often as the others ping it, and stops dialling out before they give up on it.
DUTY_PING_SECONDS = 1.0
DUTY_MISSED_PINGS = 4
DUTY_TRUST_SECONDS = 3.0
assert 2 * DUTY_PING_SECONDS < DUTY_TRUST_SECONDS < DUTY_MISSED_PINGS * DUTY_PING_SECONDS

# A node trusts its cache of the registry this long after it last read the changes. Whoever withdraws something waits
# a little longer before confirming it, so by then it holds on every node.
CACHE_TRUST_SECONDS = 0.25
CACHE_SPREAD_SECONDS = 0.275
assert CACHE_TRUST_SECONDS < CACHE_SPREAD_SECONDS

# How long the wake-up of a stored message is waited for. A process also forgets which mailboxes are empty unless it
# has read their shard this lately. So a store that came back behind a connection which stayed up is not taken for the
# old one. A process with live sockets reads every shard at the second interval.
COVERAGE_SECONDS = 0.8
WAKEUPS_AUDIT_SECONDS = 1.0
assert COVERAGE_SECONDS < WAKEUPS_AUDIT_SECONDS < ELECTION_SECONDS

# A node repeats which mailboxes have a live socket, and may miss two turns before it is taken to have none.
PRESENCE_REPEAT_SECONDS = 3.0
PRESENCE_SILENCE_SECONDS = 10.0
assert 3 * PRESENCE_REPEAT_SECONDS < PRESENCE_SILENCE_SECONDS

# A process repeats which keys it holds. One that falls silent may only be cut off, and is waited for much longer.
KEYS_REPORT_SECONDS = 1.0
KEYS_LISTEN_SECONDS = 3.0
KEYS_SILENCE_SECONDS = 30.0
assert 2 * KEYS_REPORT_SECONDS < KEYS_LISTEN_SECONDS < STRANDED_SECONDS < KEYS_SILENCE_SECONDS

# Mail that stays unconfirmed for UNDER_WAY_SECONDS counts as not received. After AWAY_SECONDS its wallet counts as
# away even with a live socket, which a suspended app keeps open. A live delivery is repeated only after both.
UNDER_WAY_SECONDS = 5.0
AWAY_SECONDS = 5.0
REPEAT_LIVE_SECONDS = 30.0
assert max(UNDER_WAY_SECONDS, AWAY_SECONDS) < REPEAT_LIVE_SECONDS

# How long Credo waits for the answer to a pickup, and to any other request.
CREDO_PICKUP_SECONDS = 10.0
CREDO_REQUEST_SECONDS = 15.0
# How long a pickup leaves the mail to an implicit socket, and how long that socket waits for a pickup's ack.
PRECEDENCE_SECONDS = 3.0
SETTLE_SECONDS = 2.0
assert SETTLE_SECONDS < PRECEDENCE_SECONDS < CREDO_PICKUP_SECONDS - REQUEST_SECONDS
# For handling one envelope. A stopping node lets its requests finish.
DEADLINE_SECONDS = 12
STOP_GRACE_SECONDS = 15
assert UNDER_WAY_SECONDS + REQUEST_SECONDS < DEADLINE_SECONDS < min(CREDO_REQUEST_SECONDS, STOP_GRACE_SECONDS)

# A backup's follower reads the changes this often, and tells the nodes how far it has come less often. It is a
# trouble only after an election or a restart of NATS would have passed.
FOLLOW_SECONDS = 0.5
FOLLOWER_TOLD_SECONDS = 2.0
FOLLOWER_LATE_SECONDS = 60.0
assert FOLLOW_SECONDS < FOLLOWER_TOLD_SECONDS < JETSTREAM_SILENCE_SECONDS < FOLLOWER_LATE_SECONDS
# It takes a whole backup when the last is a day old, unless a nightly job has. One that has stopped is given up after a
# week, if whole backups go on.
BACKUP_SECONDS = 24 * 3600.0
BACKUP_LATE_SECONDS = 26 * 3600.0
FOLLOWER_GONE_SECONDS = 7 * 86_400.0
assert BACKUP_SECONDS < BACKUP_LATE_SECONDS < FOLLOWER_GONE_SECONDS

# Whatever lasts is checked at least this often. A trouble outlasts two missed checks, and is told to the other
# processes more often than that. `doctor` asks them, and listens for the last time.
LOOKOUT_SECONDS = 5.0
TROUBLE_SECONDS = 16.0
TROUBLES_TOLD_SECONDS = 1.0
TROUBLES_HEARD_SECONDS = 0.3
assert TROUBLES_TOLD_SECONDS < LOOKOUT_SECONDS < TROUBLE_SECONDS / 3
# Work keeps failing once it has done so for the first time. Failures further apart than the second are unrelated.
FAILING_SECONDS = 3.0
FAILURES_APART_SECONDS = 90.0
assert FAILING_SECONDS < JETSTREAM_SILENCE_SECONDS < FAILURES_APART_SECONDS
