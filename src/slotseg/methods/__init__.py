"""The trainable methods, each with its config, model, recipes and training."""
