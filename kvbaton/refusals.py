"""Tells the user's mistakes from our own faults. The first get one line, and the second a traceback."""


class InputError(ValueError):
    """Refuses something that the user gave: a flag, a file or a request.

    Python and libraries raise a plain ValueError for a wrong shape or a failed unpacking. That is a fault of ours,
    since input that could cause one should have been refused before.
    """


class NoRoomError(InputError):
    """Refuses to start a worker in the memory that is free."""


# A UnicodeDecodeError means that one of the user's files is not text.
USER_ERRORS = (InputError, UnicodeDecodeError, OSError)
