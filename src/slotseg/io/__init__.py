"""Reads images, TIFF stacks and video, and guards output directories."""
