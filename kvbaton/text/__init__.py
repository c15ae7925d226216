"""Converts between text and tokens: templates, detokenising, stop strings, grammars, and the parts of a chat answer."""
