"""Carries out the keeper's commands. Its methods take long, and run on a thread beside the steps."""

import logging
import re
import shutil
import time
from pathlib import Path

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import copy_checkpoint, open_update
from kvbaton.engine.fingerprint import weights_id
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.refusals import USER_ERRORS, InputError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.generations import Ledger
from kvbaton.server.protocol.messages import Update
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.ranks.group import RankGroup

log = logging.getLogger(__name__)

_COPY_NAME = re.compile(r"update-(\d+)-([0-9a-f]{32})")  # its ledger's serial, and its id


class UpdateLoader:
    def __init__(self, runner: ModelRunner, ranks: RankGroup, options: ServerOptions) -> None:
        self._runner = runner
        self._ranks = ranks
        self._in_place = options.update_weights_in_place
        self._copy_dir = Path(options.weight_copy_dir).expanduser().absolute() if options.weight_copy_dir else None

    def prepare(self, command: commands.CheckWeights | commands.LoadWeights) -> events.WeightEvent:
        try:
            return self._check(*command) if isinstance(command, commands.CheckWeights) else self._load(*command)
        except Exception as error:  # nothing that is being served has been touched, so the worker can go on
            if isinstance(error, USER_ERRORS):
                return events.WeightsFailed(str(error))
            log.exception("cannot load %r", command.source.path)
            return events.WeightsFailed(repr(error))

    def _check(self, source: WeightSource, update: Update | None) -> events.WeightsChecked:
        served = self._runner.config.checkpoints["target"]
        checkpoint, checked = open_update(served, source)
        for notice in checkpoint.file_notices:
            log.warning("update: %s", notice)
        fits_beside = self._runner.has_room_for(checkpoint, num_kept=1) and not self._in_place
        if not fits_beside and not self._runner.has_room_for(checkpoint, num_kept=0):
            raise InputError(f"{source.path} does not fit beside the pool, even in place of the present weights")
        if update and self._copy_dir:
            copy = self._copy_dir / f"update-{update.serial}-{update.id}"
            copy_checkpoint(checked.path, copy)
            _, checked = open_update(served, source._replace(path=str(copy)))
        return events.WeightsChecked(checked, fits_beside)

    def _load(self, source: WeightSource, only_read: bool) -> events.WeightsLoaded:
        began = time.monotonic()
        digest = self._ranks.load_weights(source, only_read)
        log.info("%s %r in %.1f s", "read" if only_read else "loaded", source.path, time.monotonic() - began)
        return events.WeightsLoaded(digest, weights_id(self._runner.fingerprint_with(digest)))

    def remove_old_copies(self, ledger: Ledger, refused_update_id: str = "") -> None:
        """Workers may share the folder, so any other copy for a later ledger may be another's work in progress."""
        for copy in self._copy_dir.glob("*") if self._copy_dir else ():
            name = _COPY_NAME.fullmatch(copy.name)
            if name is None or str(copy) in (ledger.current.source or ()):
                continue
            if int(name[1]) <= ledger.serial or name[2] == refused_update_id:
                shutil.rmtree(copy, ignore_errors=True)
