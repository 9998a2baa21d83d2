"""A user's corrections of a job's results: class decisions, mask edits and their storage."""
