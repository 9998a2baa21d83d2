"""The training stages of a slot run."""
