"""Frozen pretrained networks, and their downloads."""
