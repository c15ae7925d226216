"""Makes the tokenizer from a worker's description of its model and from the API's flags."""

import json

from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol import messages
from kvbaton.text.sampling_defaults import read_sampling_defaults
from kvbaton.text.tokenizer import ModelTokenizer


def make_tokenizer(
    description: messages.Description,
    options: ServerOptions,
    template: str | None,
) -> ModelTokenizer:
    return ModelTokenizer(
        description.files,
        model_name=description.name,
        model_type=description.model_type,
        vocab_size=description.vocab_size,
        eos_token_ids=description.eos_token_ids,
        chat_template=template,
        chat_template_kwargs=json.loads(options.default_chat_template_kwargs or "{}"),
        tool_format=options.tool_call_parser,
        sampling_defaults=read_sampling_defaults(description.files, options.sampling_defaults),
        experts_shape=description.experts_shape,
    )
