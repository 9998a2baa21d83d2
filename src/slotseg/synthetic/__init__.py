"""Procedurally generated images and clips with exact ground truth."""
