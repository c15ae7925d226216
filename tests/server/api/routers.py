"""Tests a router's flags without starting workers: one more router joins a cluster that is running."""

from contextlib import contextmanager

from tests.support.deploy import Api, free_port, until


def start_router(cluster, **options):
    """Returns a client of the new router, with its process in `router`. It ends with the cluster."""
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}")
    api.router = cluster.start("router", {"port": port, "bootstrap": cluster.address, **options})
    until(api.healthy)
    return api


@contextmanager
def another_router(cluster, **options):
    """Ends the router with the block, as a cluster that other tests share requires."""
    api = start_router(cluster, **options)
    try:
        yield api
    finally:
        api.router.kill()
    assert "Traceback" not in api.router.log()
