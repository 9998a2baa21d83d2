"""Types, configs, errors, files, randomness, hardware and processes, for all other packages."""
