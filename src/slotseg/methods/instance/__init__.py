"""The instance model: a frozen ViT whose patches propose masks, with tiling and training."""
