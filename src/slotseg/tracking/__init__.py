"""Associates objects across frames."""
