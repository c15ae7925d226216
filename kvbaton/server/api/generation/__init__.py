"""Prepares and follows a request, in terms that every dialect shares."""
