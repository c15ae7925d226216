"""The pieces that a chat format's incremental parser is made of."""
