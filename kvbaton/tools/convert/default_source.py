"""Names the model on the hub that the default model is converted from."""

from kvbaton.engine.checkpoint import hub

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # the shipped fitted tensors are for these weights alone


def pin_source(source: str) -> str:
    """Pins a hub id to a commit, as `hub.pin` does. The default model's source always gets `REVISION`."""
    is_default = source == SOURCE and hub.is_hub_id(source)
    return hub.pin(source, REVISION if is_default else None)
