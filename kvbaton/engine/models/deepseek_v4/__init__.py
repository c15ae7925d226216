"""DeepSeek-V4 has hyper-connections, windowed and compressed attention, and MoE in every layer.

Imports no torch.
"""

from kvbaton.engine.models.deepseek_v4.config import DeepseekV4Config

__all__ = ["DeepseekV4Config"]
