"""The training loop of every task, with its optimisers, loggers and profiler."""
