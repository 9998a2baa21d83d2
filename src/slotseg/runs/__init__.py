"""The run directory, its typed records and its migrations."""
