"""Operators on plain arrays."""
