"""Errors, requests and results. Needs only numpy."""
