"""Moves and stores pages, as bytes. Nothing here knows what a page holds."""
