"""A clip of a red square that starts to move in frame 4, and a stationary green one."""

import numpy as np


def draw_frame(frame_index):
    pixels = np.zeros((40, 64, 3), np.uint8)
    left = 2 + 3 * max(0, frame_index - 3)
    pixels[4:12, left : left + 8, 0] = 255
    pixels[26:32, 30:36, 1] = 255
    return pixels


FRAMES = [draw_frame(frame_index) for frame_index in range(12)]
