"""The video prediction method: training, validation and evaluation on clips."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from slotseg.core.drawing import draw_overlay
from slotseg.core.errors import SlotsegError, format_command, format_option
from slotseg.core.progress import suppress_messages
from slotseg.datasets.clips import find_clips, raise_unless_too_short, select_clips, split_clips
from slotseg.io.cache import hash_value
from slotseg.io.entries import Inputs
from slotseg.io.images import crop_center_square, resize_image
from slotseg.io.packed import hash_file_contents
from slotseg.io.sources import Clip, log_unreadable, subsample_indices
from slotseg.methods.base import (
    EXAMPLE_COUNT,
    EXAMPLE_SIZE,
    MAX_MONITORED_SAMPLES,
    CheckpointValidation,
    EvalOptions,
    Method,
)
from slotseg.methods.leakage import read_training_images, report_exclusions
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.video_prediction.config import VideoConfig
from slotseg.methods.video_prediction.dataset import ClipDataset, PackedClips, pack_clips
from slotseg.methods.video_prediction.predictor import FramePredictor
from slotseg.methods.video_prediction.recipes import RECIPES
from slotseg.methods.video_prediction.scoring import VideoScores, score_predictions
from slotseg.methods.video_prediction.training import (
    INITIALIZATION_SEED_NAME,
    TRAINING_CLIPS,
    build_video_task,
)
from slotseg.postprocess.refinement import upsample_masks
from slotseg.pretrained import format_run_name
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer


class VideoMethod(Method[VideoConfig]):
    """One video prediction run. The API completes this class with the default segmenter."""

    task = "video"
    config_type = VideoConfig
    scores_type = VideoScores
    purpose = "predict frames"
    recipes: ClassVar = RECIPES

    @abstractmethod
    def load_default_segmenter(self) -> Segmenter:
        """Loads the model whose masks are the prior of the pair loss."""

    def train(self, data: Inputs, donor: Run | None) -> Callable[[], VideoScores] | None:
        """Trains on the training clips of `data`. See `Method.train`."""
        model, training = self.config.model, self.config.training
        training_clips, validation_clips = split_clips(find_clips(data, log_unreadable), data)
        dataset = pack_clips(training_clips, model.image_size, model.window_length, log_unreadable)
        build_task = partial(
            build_video_task,
            self.config,
            self.run,
            dataset,
            self.hardware,
            self.load_default_segmenter,
        )
        trainer = Trainer(self.hardware, training.seed)
        trainer.fit(build_task, training.train, self.run, INITIALIZATION_SEED_NAME)
        return (
            partial(self._score_validation_clips, validation_clips, data)
            if validation_clips
            else None
        )

    @classmethod
    def compute_validation_digest(cls, data: Any) -> str:
        """Returns a digest of the content of the validation clips in `data`."""
        with suppress_messages():
            _, clips = split_clips(find_clips(data, log_unreadable), data)
        entries = [entry for clip in clips for entry in clip.entries]
        file_digest = hash_file_contents(entry.path for entry in entries if entry.path)
        array_digests = [entry.compute_digest() for entry in entries if not entry.path]
        return hash_value([file_digest, array_digests])

    def evaluate(self, data: Path, options: EvalOptions) -> VideoScores:
        """Scores the windows of `data` that the run was not trained on. See `Method.evaluate`."""
        for name in "protocol", "slots", "subset", "max_detections":
            if getattr(options, name) != EvalOptions._field_defaults[name]:
                raise SlotsegError(f"{format_option(name)} does not apply to a video run.")
        config = self.config.apply_overrides(options.settings)
        if options.samples is not None:
            config = config.replace(inference=config.inference.replace(samples=options.samples))
        predictor = FramePredictor(self.run, config, self.hardware)
        clips = select_clips(find_clips(data, raise_unless_too_short), options.split, data)
        packed, starts = self._select_windows(clips, data, config, options.scores_training_data)
        return score_predictions(predictor, packed, starts)

    def validate_checkpoint(self, data: Inputs) -> CheckpointValidation:
        """Scores a sample of the validation windows of `data`, if it has any."""
        _, clips = split_clips(find_clips(data, log_unreadable), data)
        scores = self._score_validation_clips(clips, data, MAX_MONITORED_SAMPLES) if clips else None
        return CheckpointValidation(scores, warnings=None)

    def list_scoring_repositories(self) -> list[str]:
        """Returns the repository of LPIPS's backbone, unless LPIPS is turned off."""
        lpips = self.config.inference.lpips
        return lpips.list_repositories() if lpips else []

    def load(self, settings: Mapping[str, Any]) -> NoReturn:
        """Raises `SlotsegError`, since a video run is not a segmenter."""
        raise SlotsegError(
            f"{format_run_name(self.run.directory)} predicts frames, and has no masks to give. Use "
            f"{format_command('predict')} with it, or {format_command('segment')} with another "
            "model to track objects."
        )

    def load_predictor(self, settings: Mapping[str, Any]) -> FramePredictor:
        """Loads the run's model, with the user's dotted `settings` applied to its config."""
        return FramePredictor(self.run, self.config.apply_overrides(settings), self.hardware)

    def _select_windows(
        self, clips: list[Clip], data: object, config: VideoConfig, include_training: bool
    ) -> tuple[PackedClips, np.ndarray]:
        """Packs `clips`, and returns the first rows of the back-to-back windows to score."""
        length = config.model.window_length
        dataset = pack_clips(clips, config.model.image_size, length, raise_unless_too_short)
        starts = dataset.packed.list_window_starts(length, stride=length)
        if include_training:
            return dataset.packed, starts
        rows = starts[:, None] + np.arange(length)
        is_seen = self._find_training_frames(dataset)[rows].any(1)
        report_exclusions(int(is_seen.sum()), int((~is_seen).sum()), "window", data)
        return dataset.packed, starts[~is_seen]

    def _find_training_frames(self, dataset: ClipDataset) -> np.ndarray:
        """Marks the rows of recorded training frames, and all rows of recorded training clips."""
        is_training = np.isin(dataset.frame_digests, list(read_training_images(self.run)))
        clip_digests = set(self.run.require_record(TRAINING_CLIPS))
        for span in dataset.packed.spans:
            if span.digest in clip_digests:
                is_training[span.start : span.stop] = True
        return is_training

    def _score_validation_clips(
        self, clips: list[Clip], data: Inputs, max_windows: int | None = None
    ) -> VideoScores:
        predictor = self.load_predictor({})
        name = data if isinstance(data, Path) else "the validation clips"
        packed, starts = self._select_windows(clips, name, self.config, include_training=False)
        if max_windows:
            starts = starts[subsample_indices(len(starts), max_windows)]
        example_starts = starts[subsample_indices(len(starts), EXAMPLE_COUNT)]
        self._save_validation_examples(predictor, packed, example_starts)
        return score_predictions(predictor, packed, starts)

    def _save_validation_examples(
        self, predictor: FramePredictor, packed: PackedClips, starts: np.ndarray
    ) -> None:
        """Saves the futures of the window that changes most, and the slots of all windows."""
        model = self.config.model
        windows = packed.frames[starts[:, None] + np.arange(model.window_length)]
        context = windows[:, : model.context]
        changes = np.abs(windows[:, -1].astype(int) - context[:, -1]).sum((1, 2, 3))
        (window,) = packed.read_original_windows(starts[[changes.argmax()]], model.window_length)
        predicted = predictor.predict_frames(list(window[: model.context]), model.future)
        self.save_examples("true-future", map(crop_center_square, window[model.context :]))
        self.save_examples("predicted-future", map(crop_center_square, predicted))
        frames = [resize_image(pixels, EXAMPLE_SIZE, EXAMPLE_SIZE) for pixels in context[:, -1]]
        self.save_examples("frames", frames)
        for layer_name, layer_masks in predictor.compute_slot_masks(context).items():
            overlays = (
                np.asarray(draw_overlay(frame, upsample_masks(masks, frame) + 1))
                for frame, masks in zip(frames, layer_masks, strict=True)
            )
            self.save_examples(f"slots-of-{layer_name}", overlays)
