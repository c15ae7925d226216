"""Sets every timeout between processes, in seconds, and checks the order that keeps pages safe."""

from kvbaton.refusals import InputError

# Whoever waits for something asks for it again this often.
POLL_INTERVAL_S = 0.5

# A transport fails a write whose link has been dead for this long.
TRANSPORT_TIMEOUT_S = 3.0
# A worker closes a grant when no write to that peer has finished for this long.
WRITE_STALL_TIMEOUT_S = 3.5
# A peer is given up on after this much silence. Its work moves on, but silence never frees a page
# that the peer may write.
# This is the default of --peer-timeout.
PEER_TIMEOUT_S = 4.0
# A holder of cached pages is given up on after this many peer timeouts, since it has nothing to
# compute and the fetch can be done without.
FETCH_PEER_TIMEOUTS = 0.5
# After a write has failed or its writer has died, bytes on the wire can still land. Their pages are
# held this long.
LATE_WRITE_WINDOW_S = 4.0
# A worker drops a request that no router has asked about for this many peer timeouts.
ORPHAN_PEER_TIMEOUTS = 2
# Pages that have been in quarantine this long no longer count as room, so requests that need them
# move.
LASTING_QUARANTINE_S = 5.0
# A worker that has had too much of its pool in quarantine for this long drains and exits, to be
# restarted.
QUARANTINE_RESTART_S = 60.0
# A worker exits when a step, or a task of one of its other threads, takes this long. The default of
# --watchdog-timeout.
WATCHDOG_TIMEOUT_S = 300.0

# A page from the host tier or the store counts as a miss if it has not come in this time.
TIER_TIMEOUT_S = 1.0
# A page also gets the time that its bytes take at this rate.
TIER_MIN_BYTES_PER_S = 10e6
# A restarted bootstrap service first hears from the old workers, so that a newcomer cannot set the
# fingerprint.
BOOTSTRAP_GRACE_S = 3 * POLL_INTERVAL_S
# A draining worker stays at least this long, so that every router hears of it.
DRAIN_NOTICE_S = 2 * POLL_INTERVAL_S
# A worker exits when reading or loading an update takes this long, so that a dead file system holds
# up no update.
LOAD_TIMEOUT_S = 3600.0
# A worker that could not load the current weights tries again after this.
LOAD_RETRY_S = 30.0
# A request waits this long for a decode worker, which is enough for one to restart.
NO_WORKER_TIMEOUT_S = 120.0

# The control channel gives up opening a connection after this long.
CONNECT_TIMEOUT_S = 2.0
# It pings each connection this often.
CONNECTION_PING_S = 2.0
# It replaces a connection that has not answered for this long.
DEAD_CONNECTION_S = 6.0
# It closes a connection that has not been used for this long.
IDLE_CONNECTION_S = 30.0

# A worker stops telling its peers that it is well while one of its ranks has been silent for this
# long.
RANK_STALL_S = 3 * POLL_INTERVAL_S
# A worker exits when one of its ranks has been silent for this long.
RANK_TIMEOUT_S = 15.0
# Ranks cannot do without a message, so a connection between two of them is not replaced while the
# worker may live.
RANK_DEAD_CONNECTION_S = 2 * RANK_TIMEOUT_S
# Ranks have this long to find each other, and to wait for the slowest rank to load.
RANK_JOIN_TIMEOUT_S = 3600.0

assert TRANSPORT_TIMEOUT_S < LATE_WRITE_WINDOW_S, "a page would be freed while a broken write could still land in it"
assert TRANSPORT_TIMEOUT_S < WRITE_STALL_TIMEOUT_S, "the transport knows most about a dead link, so it gives up first"
assert 4 * POLL_INTERVAL_S <= WRITE_STALL_TIMEOUT_S, "a few lost messages would look like silence"
assert LATE_WRITE_WINDOW_S < LASTING_QUARANTINE_S < QUARANTINE_RESTART_S, "an ordinary death must not look lasting"
assert QUARANTINE_RESTART_S < NO_WORKER_TIMEOUT_S, "a request must outwait the restart that makes room for it"


def check_order(peer_timeout_s: float, watchdog_timeout_s: float) -> None:
    """Checks the two timeouts that are flags.

    No page's safety rests on either, so processes need not agree on them.
    """
    if peer_timeout_s <= WRITE_STALL_TIMEOUT_S:
        reason = "after which a prefill worker gives up on a stalled write"
        raise InputError(f"--peer-timeout must be above {WRITE_STALL_TIMEOUT_S} s, {reason}")
    if watchdog_timeout_s <= peer_timeout_s:
        reason = "so that a worker outlasts any pause that its peers would wait out"
        raise InputError(
            f"--watchdog-timeout must be above --peer-timeout ({peer_timeout_s:g} s), {reason}",
        )
