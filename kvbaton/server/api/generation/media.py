"""Says the same in every dialect about an image, a sound or a file, which no served model can read."""

from typing import Literal, get_args

from kvbaton.server.api.http.errors import ApiError

TextPartType = Literal["text", "input_text", "output_text"]
TEXT_PART_TYPES = get_args(TextPartType)

_REASON = "this model reads only text"


def left_out_note(part_type: str) -> str:
    """Returns the text that stands in a prompt in place of such a part."""
    return f"[{part_type} left out: {_REASON}]"


def media_error(part_type: str, path: str) -> ApiError:
    """Returns the error that refuses the part at `path`."""
    reason = f"{_REASON}; of a multimodal checkpoint, only the text model is served"
    return ApiError(400, f"{part_type} is not supported: {reason}", f"{path}.type")
