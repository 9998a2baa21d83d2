"""The public functions; each command is a thin wrapper round one."""
