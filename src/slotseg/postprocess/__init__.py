"""Mask refinement, polygons, clustering and classification of predicted objects."""
