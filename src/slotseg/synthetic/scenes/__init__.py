"""Generated scenes of multi-part objects, with masks, attributes and questions."""
