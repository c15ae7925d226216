"""Carries out the weight manager's commands, which take long, while steps go on."""

import logging
import re
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import copy_checkpoint, open_update
from kvbaton.engine.fingerprint import weights_id
from kvbaton.refusals import USER_ERRORS, InputError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.generations import Ledger
from kvbaton.server.protocol.messages import Update
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.ranks.group import RankGroup

log = logging.getLogger(__name__)

_COPY_NAME = re.compile(r"update-(?P<ledger_serial>\d+)-(?P<update_id>[0-9a-f]{32})")


class UpdateLoader:
    """Runs one command at a time on the `update` thread, which waits while the ranks load or drop."""

    def __init__(self, ranks: RankGroup, options: ServerOptions) -> None:
        self._ranks = ranks
        self._served = ranks.local.runner.config.checkpoints["target"]
        self._weights = ranks.local.runner.weights
        self._in_place = options.update_weights_in_place
        self._copy_dir: Path | None = None
        if options.weight_copy_dir:
            self._copy_dir = Path(options.weight_copy_dir).expanduser().absolute()
        self._thread = ThreadPoolExecutor(1, "update")

    def prepare(
        self,
        command: commands.CheckWeights | commands.LoadWeights,
    ) -> Future[events.WeightEvent]:
        return self._thread.submit(self._prepare, command)

    def drop(self, command: commands.DropWeights) -> Future[None]:
        return self._thread.submit(self._ranks.drop_weights, command)

    def remove_old_copies(self, command: commands.RemoveOldCopies) -> Future[None]:
        return self._thread.submit(self._remove_old_copies, command.ledger, command.refused_update_id)

    def _prepare(self, command: commands.CheckWeights | commands.LoadWeights) -> events.WeightEvent:
        """Reports any failure and goes on, since nothing that is being served has been touched."""
        try:
            if isinstance(command, commands.CheckWeights):
                return self._check(command.source, command.update)
            return self._load(command.source, command.only_read)
        except USER_ERRORS as error:
            return events.WeightsFailed(str(error))
        except Exception as error:
            log.exception("cannot load %r", command.source.path)
            return events.WeightsFailed(repr(error))

    def _check(self, source: WeightSource, update: Update | None) -> events.WeightsChecked:
        checkpoint, checked = open_update(self._served, source)
        for notice in checkpoint.file_notices:
            log.warning("update: %s", notice)
        fits_beside = self._weights.has_room_for(checkpoint, num_kept=1) and not self._in_place
        if not fits_beside and not self._weights.has_room_for(checkpoint, num_kept=0):
            raise InputError(
                f"{source.path} does not fit beside the pool, even in place of the present weights",
            )
        if update and self._copy_dir:
            copy = self._copy_dir / f"update-{update.serial}-{update.id}"
            copy_checkpoint(checked.path, copy)
            _, checked = open_update(self._served, source._replace(path=str(copy)))
        return events.WeightsChecked(checked, fits_beside)

    def _load(self, source: WeightSource, only_read: bool) -> events.WeightsLoaded:
        began = time.monotonic()
        digest = self._ranks.load_weights(source, only_read)
        verb = "read" if only_read else "loaded"
        log.info("%s %r in %.1f s", verb, source.path, time.monotonic() - began)
        fingerprint = self._weights.fingerprint_with(digest)
        return events.WeightsLoaded(digest, weights_id(fingerprint), self._weights.num_cache_fallbacks)

    def _remove_old_copies(self, ledger: Ledger, refused_update_id: str) -> None:
        """Spares other copies for later ledgers, which a worker with the same folder may be making."""
        if self._copy_dir is None:
            return
        for copy in self._copy_dir.glob("*"):
            name = _COPY_NAME.fullmatch(copy.name)
            if name is None or str(copy) in (ledger.current.source or ()):
                continue
            if int(name["ledger_serial"]) <= ledger.serial or name["update_id"] == refused_update_id:
                shutil.rmtree(copy, ignore_errors=True)
