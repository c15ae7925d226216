"""Settles which files every process will load, and the name that the model has in replies."""

import os
import sys
from dataclasses import replace
from typing import TypeVar

from kvbaton.server.options import ServerOptions

Options = TypeVar("Options", bound=ServerOptions)


def with_model(options: Options) -> Options:
    """If the default model has to be converted first, the whole command starts again afterwards."""
    from kvbaton.engine.preflight import pin_revisions

    path = options.model_path
    name = options.model_path
    if not path:
        from kvbaton.tools.convert import default_model

        if default_model.prepare():  # start afresh, without the converter's memory
            os.execv(sys.executable, sys.orig_argv)
        path = str(default_model.folder())
        name = default_model.SOURCE
    options = replace(options, model_path=path, served_model_name=options.served_model_name or name)
    return pin_revisions(options)
