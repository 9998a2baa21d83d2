"""Video prediction: the Perceptual Slot Attention paper's models, and `quick-video`."""
