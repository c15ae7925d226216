"""Commands that talk to a running server: `bench`, `verify` and `chat`."""
