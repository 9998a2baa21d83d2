"""Self-training on pseudo-labels, and fine-tuning on annotations."""
