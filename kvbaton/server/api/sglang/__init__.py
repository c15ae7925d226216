"""Speaks SGLang's own routes, which trainers call: `/generate`, and the admin routes."""
