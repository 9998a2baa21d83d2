"""Decoders, which reconstruct an image or its features from slots."""
