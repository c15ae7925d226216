"""Every timeout between processes, in seconds, and the order that keeps pages safe."""

# Whoever waits for something asks for it again this often.
POLL_INTERVAL_S = 0.5

# A transport fails a write whose link has been dead for this long.
TRANSPORT_TIMEOUT_S = 3.0
# A prefill worker cancels a grant when no write to that decode worker has finished for this long.
WRITE_STALL_TIMEOUT_S = 3.5
# Silence after which a peer is given up on. Its work moves on, but silence never frees a page that it may write.
PEER_TIMEOUT_S = 4.0
# After a write has failed or its writer has died, bytes on the wire can still land. Their pages are held this long.
LATE_WRITE_WINDOW_S = 4.0
# A worker drops a request that no router has asked about for this long.
ORPHAN_TIMEOUT_S = 2 * PEER_TIMEOUT_S

# For each page from the host tier or the store. After it, the page is a miss.
TIER_TIMEOUT_S = 1.0
# A restarted bootstrap service first hears from the old workers, so that a newcomer cannot set the fingerprint.
BOOTSTRAP_GRACE_S = 3 * POLL_INTERVAL_S
# A draining worker stays at least this long, so that every router hears of it.
DRAIN_NOTICE_S = 2 * POLL_INTERVAL_S
# A request waits this long for a decode worker, which is enough for one to restart.
NO_WORKER_TIMEOUT_S = 120.0

# The control channel: opening a connection, replacing one that has stopped answering, and closing an unused one.
CONNECT_TIMEOUT_S = 2.0
CONNECTION_PING_S = 2.0
DEAD_CONNECTION_S = 6.0
IDLE_CONNECTION_S = 30.0

# A worker exits when one of its ranks has not taken or answered a call for this long.
RANK_TIMEOUT_S = 15.0
# For the ranks to find each other. It limits each collective too, and the first waits for the slowest rank to load.
RANK_JOIN_TIMEOUT_S = 3600.0

assert TRANSPORT_TIMEOUT_S < LATE_WRITE_WINDOW_S, "a page would be freed while a broken write could still land in it"
assert TRANSPORT_TIMEOUT_S < WRITE_STALL_TIMEOUT_S < PEER_TIMEOUT_S, "the side that knows most should give up first"
assert 4 * POLL_INTERVAL_S <= PEER_TIMEOUT_S, "a few lost messages would look like silence"
assert PEER_TIMEOUT_S < ORPHAN_TIMEOUT_S, "a worker would drop requests that their router still counts on"
