"""Encoders, which turn an image into a feature grid."""
