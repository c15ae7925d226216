"""Tells the user's mistakes from our own faults. The first get one line, and the second a traceback."""

import dis


def is_refusal(error: BaseException) -> bool:
    """kvbaton refuses bad input with `raise ValueError(...)`.

    Python and libraries raise that type too, for a wrong shape or a failed unpacking. Those are faults of ours, since
    input that could cause one should have been refused before.
    """
    if not isinstance(error, ValueError) or error.__traceback__ is None:
        return False
    if isinstance(error, UnicodeDecodeError):  # a file of the user's that is not text
        return True
    innermost = error.__traceback__
    while innermost.tb_next:
        innermost = innermost.tb_next
    frame = innermost.tb_frame
    is_ours = frame.f_globals.get("__name__", "").partition(".")[0] == __package__
    return is_ours and dis.opname[frame.f_code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
