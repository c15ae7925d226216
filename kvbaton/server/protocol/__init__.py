"""Defines how processes talk: the messages, the channel that carries them, and the timeouts."""
