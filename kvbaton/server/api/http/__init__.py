"""Carries requests and replies over HTTP, whatever their dialect."""
