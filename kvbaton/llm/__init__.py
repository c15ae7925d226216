"""`LLM`: the server's request handling and its engine loop, in the caller's process."""
