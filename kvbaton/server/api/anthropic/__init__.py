"""Speaks Anthropic's Messages API, which Claude Code uses."""
