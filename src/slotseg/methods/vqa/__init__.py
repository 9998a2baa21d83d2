"""Visual question answering on frozen slots, as a downstream test of their quality."""
