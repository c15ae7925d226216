"""Has each model family's chat format. `chat_format.py` is the interface, and `registry.py` picks a checkpoint's."""
