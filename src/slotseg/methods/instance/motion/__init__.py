"""A moving-object detector that is trained without labels on the video of a fixed camera."""
