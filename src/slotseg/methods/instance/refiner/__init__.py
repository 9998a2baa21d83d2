"""The mask refiner: a small U-Net that moves one coarse mask onto the edges of its object."""
