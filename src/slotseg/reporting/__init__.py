"""The review page and its server, the comparison page, plots and terminal output."""
