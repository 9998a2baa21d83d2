"""Videos and animations give the frames that a player shows, at the times that it shows them."""

import struct
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
from PIL import GifImagePlugin, Image

from slotseg.core.errors import UnreadableError
from slotseg.io.frames import count_frames, read_frame_rate, read_frames
from slotseg.io.video_writer import open_video_writer

B_FRAME_OPTIONS = {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP_OPTIONS = {"x264-params": B_FRAME_OPTIONS["x264-params"] + ":open-gop=1"}


def draw_indexed_frames(frame_count, shape=(48, 64)):
    """Returns uniform frames whose gray level encodes their index."""
    return [np.full((*shape, 3), 20 + 6 * index, np.uint8) for index in range(frame_count)]


def decode_indices(frames):
    return [round((frame.pixels.mean() - 20) / 6) for frame in frames]


def encode_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    *,
    options=None,
    container_options=None,
    source_format="rgb24",
    configure_stream=None,
):
    with av.open(path, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 25, dict(options or {}))
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixel_format
        if configure_stream:
            configure_stream(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), source_format)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def concatenate_streams(path, *recordings):
    path.write_bytes(b"".join(encode_video(path, frames).read_bytes() for frames in recordings))
    return path


def read_all_frames(path):
    """Also checks that the frame count agrees."""
    frames = list(read_frames(path, range(1000)))
    assert [frame.frame_index for frame in frames] == list(range(count_frames(path)))
    return frames


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("ts", "libx264"),
        ("m2ts", "libx264"),
        ("flv", "flv"),
        ("ogv", "libvpx"),
        ("mxf", "mpeg2video"),
        ("y4m", "rawvideo"),
        ("vob", "mpeg2video"),
        ("m2v", "mpeg2video"),
        ("dv", "dvvideo"),
        ("3g2", "mpeg4"),
        ("avi", "libx264"),
        ("wmv", "wmv2"),
    ],
)
def test_each_container_gives_its_frames_and_times(tmp_path, suffix, codec):
    shape = (576, 720) if suffix == "dv" else (48, 64)
    path = encode_video(tmp_path / f"a.{suffix}", draw_indexed_frames(6, shape), codec)
    frames = read_all_frames(path)
    assert decode_indices(frames) == list(range(6))
    assert read_frame_rate(path) == 25
    assert [frame.time for frame in frames] == [Fraction(index, 25) for index in range(6)]


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_display_matrix_and_aspect_ratio_are_applied(tmp_path, quarter_turns, is_mirrored, suffix):
    def configure_stream(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(3 if suffix == "mp4" else 2)

    pixels = np.zeros((32, 96, 3), np.uint8)
    pixels[:8, :32] = 255
    path = tmp_path / f"a.{suffix}"
    encode_video(path, [pixels[:, ::2]] * 2, configure_stream=configure_stream)
    # An MP4's own aspect ratio overrides the codec's.
    path.write_bytes(path.read_bytes().replace(b"pasp\0\0\0\3", b"pasp\0\0\0\2"))
    expected = np.rot90(pixels, quarter_turns)[:, :: -1 if is_mirrored else 1]
    for frame in read_all_frames(path):
        assert np.array_equal(frame.pixels > 128, expected > 128)


def test_resolution_change_keeps_the_size_of_the_first_frame(tmp_path):
    small = np.zeros((48, 64, 3), np.uint8)
    small[8:24, 16:40] = 255
    large = small.repeat(2, 0).repeat(2, 1)
    frames = read_all_frames(concatenate_streams(tmp_path / "a.ts", [large] * 3, [small] * 3))
    assert [frame.pixels.shape for frame in frames] == [large.shape] * 6
    assert np.mean((frames[-1].pixels > 128) == (large > 128)) > 0.999


def test_times_keep_increasing_across_timestamp_resets(tmp_path):
    pixels = draw_indexed_frames(9)
    path = concatenate_streams(tmp_path / "a.ts", pixels[:4], pixels[4:7], pixels[7:])
    frames = read_all_frames(path)
    assert decode_indices(frames) == list(range(9))
    assert [frame.time for frame in frames] == [Fraction(index, 25) for index in range(9)]
    assert next(read_frames(path, {8})).time == Fraction(8, 25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transfer", "gray_code", "white_code"), [("smpte2084", 397, 573), ("arib-std-b67", 397, 721)]
)
def test_hdr_is_tone_mapped(tmp_path, transfer, gray_code, white_code):
    """The 10-bit codes are BT.2408's levels of an 18% gray card and of reference white."""
    with av.open(tmp_path / "a.mp4", "w") as container:
        options = {"x264-params": f"colorprim=bt2020:transfer={transfer}:colormatrix=bt2020nc"}
        layout = {"width": 64, "height": 48, "pix_fmt": "yuv420p10le"}
        stream = container.add_stream("libx264", 25, options, **layout)
        for luma_code in 64, gray_code, white_code:
            frame = av.VideoFrame(64, 48, "yuv420p10le")
            for plane, code in zip(frame.planes, (luma_code, 512, 512), strict=True):
                plane.update(np.full(plane.buffer_size // 2, code, "<u2"))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    black, gray, white = (frame.pixels.mean() for frame in read_all_frames(tmp_path / "a.mp4"))
    assert black < 3
    assert gray == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=6)
    assert white > 250


@pytest.mark.parametrize("first_index", [0, 5, 11])
def test_edit_list_trims_a_video_with_b_frames(tmp_path, first_index):
    path = encode_video(tmp_path / "a.mp4", draw_indexed_frames(32), options=B_FRAME_OPTIONS)
    content = bytearray(path.read_bytes())
    edit_offset = content.rindex(b"elst") + 12
    duration, start = struct.unpack_from(">II", content, edit_offset)
    struct.pack_into(">II", content, edit_offset, duration * 7 // 32, start + 512 * first_index)
    path.write_bytes(content)
    frames = read_all_frames(path)
    assert decode_indices(frames) == list(range(first_index, first_index + 7))
    assert frames[0].time == 0


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", B_FRAME_OPTIONS),
        ("libx264", OPEN_GOP_OPTIONS),
        ("mpeg2video", {"g": "8", "bf": "2", "qmin": "1", "qmax": "1"}),
        ("libx265", {"x265-params": "keyint=8:scenecut=0:b-adapt=0:log-level=none"}),
    ],
)
def test_recording_may_start_between_key_frames(tmp_path, codec, options):
    path = encode_video(tmp_path / "a.ts", draw_indexed_frames(24), codec, options=options)
    with av.open(path) as container:
        third_packet_offset = [packet.pos for packet in container.demux()][2]
    path.write_bytes(path.read_bytes()[third_packet_offset:])
    frames = read_all_frames(path)
    assert len(frames) >= 12
    assert decode_indices(frames) == list(range(24 - len(frames), 24))


@pytest.mark.parametrize("missing_bytes", [1, 60])
def test_truncated_mp4_is_refused(tmp_path, missing_bytes):
    path = tmp_path / "a.mp4"
    encode_video(path, draw_indexed_frames(9), container_options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(UnreadableError, match="truncated"):
        count_frames(path)


def test_fragmented_mp4_is_read(tmp_path):
    path = encode_video(
        tmp_path / "a.mp4",
        draw_indexed_frames(20),
        options=B_FRAME_OPTIONS,
        container_options={"movflags": "frag_keyframe+empty_moov"},
    )
    assert decode_indices(read_all_frames(path)) == list(range(20))


@pytest.mark.parametrize("frame_indices", [range(1, 3), range(2, 0, -1), {1, 2}])
def test_decoding_stops_after_the_last_requested_frame(tmp_path, frame_indices):
    path = encode_video(tmp_path / "a.mov", draw_indexed_frames(6), "png", "rgb24")
    head, _, tail = path.read_bytes().rpartition(b"IHDR")
    path.write_bytes(head + b"oops" + tail)
    assert decode_indices(read_frames(path, frame_indices)) == [1, 2]
    with pytest.raises(UnreadableError, match="corrupt"):
        read_all_frames(path)


def test_10_bit_yuv_matches_8_bit(tmp_path):
    path = encode_video(tmp_path / "a.mkv", draw_indexed_frames(4), "ffv1", "yuv420p10le")
    assert decode_indices(read_all_frames(path)) == [0, 1, 2, 3]


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray12le", "gbrp16le", "apng"])
def test_high_bit_depth_frames_share_their_intensity_range(tmp_path, pixel_format):
    stack = np.full((4, 16, 16, 3), 900, np.uint16)
    stack[2, :8] = 4095
    if pixel_format == "apng":
        path = tmp_path / "a.png"
        path.write_bytes(imagecodecs.apng_encode(stack))
    else:
        path = tmp_path / "a.mkv"
        stored = stack[..., 0] if "gray" in pixel_format else stack
        encode_video(path, stored, "ffv1", pixel_format, source_format=pixel_format)
    frames = [*read_frames(path, {0}), *read_all_frames(path)]
    assert {frame.pixels[-1, 0, 0] for frame in frames} == {56}
    assert frames[3].pixels.max() == 255


@pytest.mark.parametrize("suffix", ["png", "apng", "avif", "gif", "webp"])
def test_animations_keep_their_timing(tmp_path, suffix):
    first, *others = map(Image.fromarray, draw_indexed_frames(3))
    path = tmp_path / f"a.{suffix}"
    first.save(path)
    assert count_frames(path) is None
    first.save(path, save_all=True, append_images=others, duration=[50, 300, 100], quality=95)
    frames = read_all_frames(path)
    assert decode_indices(frames) == [0, 1, 2]
    assert [frame.time for frame in frames] == [0, Fraction(1, 20), Fraction(7, 20)]
    assert next(read_frames(path, {2})).time == Fraction(7, 20)


def test_fallback_image_of_an_animated_png_is_not_a_frame(tmp_path):
    first, *others = map(Image.fromarray, draw_indexed_frames(3))
    first.save(tmp_path / "a.png", save_all=True, append_images=others, default_image=True)
    assert decode_indices(read_all_frames(tmp_path / "a.png")) == [1, 2]


def test_gif_past_the_frame_limit_is_refused_without_seeking_each_frame(tmp_path, monkeypatch):
    header = b"GIF89a" + struct.pack("<HH", 1, 1) + b"\x80\0\0" + bytes(3) + b"\xff" * 3
    frame = b"," + struct.pack("<HHHH", 0, 0, 1, 1) + b"\0\x02\x02\x44\x01\0"
    (tmp_path / "a.gif").write_bytes(header + frame * 1_000_001 + b";")
    monkeypatch.delattr(GifImagePlugin.GifImageFile, "n_frames")
    with pytest.raises(UnreadableError, match="limit of 1,000,000 frames"):
        count_frames(tmp_path / "a.gif")


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("ticks", [[0, 1, 2, 30, 31, 75, 76, 77, 200], [0, 90, 91, 92, 93, 94]])
def test_written_frames_keep_their_times(tmp_path, lossless, ticks):
    times = [Fraction(tick, 30) for tick in ticks]
    for name in "a.mp4", "b.mp4":
        with open_video_writer(tmp_path / name, Fraction(7, 2), lossless) as add_frame:
            for pixels, time in zip(draw_indexed_frames(len(times)), times, strict=True):
                add_frame(pixels, time)
    assert [frame.time for frame in read_all_frames(tmp_path / "a.mp4")] == times
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    with av.open(tmp_path / "a.mp4") as container:
        assert container.duration / av.time_base == pytest.approx(times[-1] + 2 / 7, abs=0.01)


@pytest.mark.parametrize("frame_rate", [Fraction(7), Fraction(24000, 1001)])
@pytest.mark.parametrize("time", [None, Fraction(0)])
def test_frames_without_a_later_time_follow_the_frame_rate(tmp_path, frame_rate, time):
    path = tmp_path / "a.mp4"
    with open_video_writer(path, frame_rate) as add_frame:
        for pixels in draw_indexed_frames(5):
            add_frame(pixels, time)
    expected = [index / frame_rate for index in range(5)]
    assert [frame.time for frame in read_all_frames(path)] == expected
    assert read_frame_rate(path) == frame_rate
