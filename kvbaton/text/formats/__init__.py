"""How each model family chats. `chat_format.py` is the interface, and `registry.py` picks a checkpoint's."""
