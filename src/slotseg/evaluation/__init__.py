"""Metrics and protocols. Nothing here depends on a method."""
