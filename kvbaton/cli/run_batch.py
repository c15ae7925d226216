"""`kvbaton run-batch`: starts a private deployment, as `serve` would, and sends it a file's rows."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from kvbaton.cli.batch_options import BatchOptions
from kvbaton.cli.launcher import plan_deployment
from kvbaton.cli.served_model import with_model
from kvbaton.engine.preflight import check_before_download
from kvbaton.refusals import InputError
from kvbaton.server.protocol.addresses import listen
from kvbaton.tools.batch.run import Server, check_files, run_batch
from kvbaton.tools.clients.client import Client

log = logging.getLogger(__name__)

_BATCHES_IN_FLIGHT = 2  # so that a finished row's place is taken at once
_MAX_DEFAULT_CONCURRENCY = 4096  # each row in flight has a thread


def _concurrency(options: BatchOptions) -> int:
    num_batches = options.decode_workers * options.for_role("decode").dp_size
    usual = _BATCHES_IN_FLIGHT * num_batches * options.max_running_requests
    return options.max_concurrency or min(usual, _MAX_DEFAULT_CONCURRENCY)


@contextmanager
def _own_server(options: BatchOptions) -> Iterator[Server]:
    # Without a key, any local user could spend the deployment's time, and probe its cache for the rows.
    options = replace(options, api_key=options.api_key or (secrets.token_hex(16),))
    check_before_download([options.for_role(role) for role in options.worker_roles])
    with listen(options.host, options.port or 0) as reserved, plan_deployment(options, reserved) as deployment:
        log.info("loading %s", options.served_model_name)
        deployment.start()
        while not deployment.is_healthy():
            if deployment.has_failed_to_start():
                raise InputError("the model could not be served, so no row was run")
            time.sleep(0.1)
        deployment.note_ready()
        yield Server(Client(deployment.url, options.api_key[0]), _concurrency(options), deployment.keep_alive)


def run_batch_command(options: BatchOptions) -> int:
    """Returns the exit status, which is 1 only if every row has failed."""
    assert options.input_file and options.output_file
    for name in (__name__, run_batch.__module__):
        logging.getLogger(name).setLevel(logging.INFO)  # --log-level is for the deployment, which has a line a row
    check_files(options.input_file, options.output_file)
    input_path = Path(options.input_file).expanduser()
    output_path = Path(options.output_file).expanduser()
    if options.base_url:
        if options.model_path:
            raise InputError("--base-url names a server that has its model already, so leave out --model-path")
        client = Client(options.base_url, next(iter(options.api_key), None))
        server = Server(client, _concurrency(options))
        tally = run_batch(input_path, output_path, client.model["id"], lambda: nullcontext(server))
    else:
        options = with_model(options)
        tally = run_batch(input_path, output_path, str(options.served_model_name), lambda: _own_server(options))
    num_answered = tally.num_rows - tally.num_failed
    log.info("%s has %d answers and %d errors", output_path, num_answered, tally.num_failed)
    return 1 if tally.num_failed and not num_answered else 0
