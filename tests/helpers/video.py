"""Writes test videos with PyAV."""

import av


def write_video(path, frames, rotation=0, times=None):
    """Writes lossless H.264 at 10 fps. `times` are timestamps in tenths of a second."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264rgb", rate=10, options={"crf": "0"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
