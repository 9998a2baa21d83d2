"""Runs a model on the key frames of a clip, ahead of the propagation that fills the others."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from slotseg.core.concurrency import MAX_BUFFERED_BYTES, start_thread_pool
from slotseg.core.distributed import processes
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Pixels
from slotseg.io.sources import SourceImage
from slotseg.tracking.key_frames import MaskPropagator
from slotseg.tracking.propagation import PropagatedMasks

Predictor = Callable[[Iterable[SourceImage]], Iterator[tuple[SourceImage, Prediction]]]

_KEY_FRAMES_PER_CHUNK = 16


def propagate_from_key_frames(
    frames: Iterable[SourceImage],
    propagator: MaskPropagator,
    interval: int,
    predict: Predictor,
    refine_masks: Callable[[Pixels, Prediction], Prediction],
) -> Iterator[tuple[SourceImage, PropagatedMasks]]:
    """Yields each frame with its masks.

    Args:
        frames: The next frames of one clip.
        propagator: That clip's state, which is updated before each frame is yielded.
        interval: The number of frames from one scheduled key frame to the next.
        predict: Runs the model, and returns the background as slot 0.
        refine_masks: Fits translated masks to a frame's pixels.
    """

    def predict_frame(frame: SourceImage) -> Prediction:
        ((_, prediction),) = predict([frame])
        return prediction

    # Only the main process has the state of a resumed clip.
    start_index = processes.broadcast_result(lambda: propagator.frame_count)
    key_frames = _predict_key_frames(enumerate(frames, start_index), interval, predict)
    # On the caller's thread, the refiner's idle OpenMP team would spin on the model's cores.
    with start_thread_pool(1) as pool:

        def refine_on_one_core(pixels: Pixels, prediction: Prediction) -> Prediction:
            return pool.submit(refine_masks, pixels, prediction).result()

        for frame, detections in key_frames:
            detect = partial(predict_frame, frame)
            refine = partial(refine_on_one_core, frame.pixels)
            yield frame, propagator.advance_frame(frame.pixels, detections, detect, refine)


def _predict_key_frames(
    indexed_frames: Iterator[tuple[int, SourceImage]], interval: int, predict: Predictor
) -> Iterator[tuple[SourceImage, Prediction | None]]:
    """Yields each frame, with a prediction if it is a scheduled key frame.

    The key frames of a chunk are predicted in parallel with the consumer of its first frames.
    """
    for first in indexed_frames:
        max_count = MAX_BUFFERED_BYTES // 2 // first[1].pixels.nbytes
        count = min(max_count, _KEY_FRAMES_PER_CHUNK * interval - 1)
        chunk = [first, *islice(indexed_frames, count)]
        key_frames = [frame for index, frame in chunk if index % interval == 0]
        results = processes.map_sharded(predict, key_frames)
        for index, frame in chunk:
            yield frame, None if index % interval else next(results)[1]
        # Exhausting the iterator ends its threads.
        next(results, None)
