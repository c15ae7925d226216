"""Reads clients' JSON schemas for the parser and the grammars. A client may send any JSON at all as a schema."""
