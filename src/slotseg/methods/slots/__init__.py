"""Slot models: the Predictive Prior paper, its baselines, and `quick`."""
