"""Builds the description of its model that a worker sends to a router."""

from kvbaton.engine.config import EngineConfig
from kvbaton.server.protocol.messages import Description


def describe_model(config: EngineConfig, served_name: str | None) -> Description:
    checkpoint = config.checkpoints["target"]
    experts_shape = None
    if config.options.enable_return_routed_experts:
        experts_shape = config.model.routed_experts.shape
    return Description(
        name=served_name or str(config.options.model_path),
        model_type=config.model.model_type,
        vocab_size=config.model.vocab_size,
        eos_token_ids=checkpoint.eos_token_ids,
        files=checkpoint.text_files(),
        experts_shape=experts_shape,
    )
