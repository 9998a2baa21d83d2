"""Priors, which give each pair of points a signed weight in the pair loss."""
