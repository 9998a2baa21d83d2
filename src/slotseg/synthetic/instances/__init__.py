"""Synthetic instance images with exact masks, used as domain-neutral training data."""
