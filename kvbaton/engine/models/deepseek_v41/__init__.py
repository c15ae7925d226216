"""DeepSeek-V4.1 is V4 with entries and selections that layers share, lagging hyper-connections, and Engram.

Imports no torch.
"""

from kvbaton.engine.models.deepseek_v41.config import DeepseekV41Config

__all__ = ["DeepseekV41Config"]
