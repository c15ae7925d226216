"""The `kvbaton` command: its flags, and the processes that it starts."""
