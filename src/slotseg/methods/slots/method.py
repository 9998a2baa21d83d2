"""The Predictive Prior paper's models and baselines, and `quick`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from slotseg.core.hardware import Hardware
from slotseg.core.types import resize_labels
from slotseg.datasets.base import Dataset
from slotseg.evaluation.masks import SlotScores
from slotseg.evaluation.pairs import compute_roc_auc
from slotseg.evaluation.protocols import get_protocol
from slotseg.methods.base import EXAMPLE_COUNT, EXAMPLE_SIZE, MaskMethod
from slotseg.methods.mask_scores import score_masks
from slotseg.methods.slots.composer import Composer
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.generation_scores import MAX_IMAGES, score_generation
from slotseg.methods.slots.pair_evaluation import PairEvaluator
from slotseg.methods.slots.plugins import require_plugins
from slotseg.methods.slots.recipes import ROWS, build_quick_recipe, build_slot_recipe
from slotseg.methods.slots.segmenter import SlotSegmenter
from slotseg.methods.slots.training.stages import SlotStages
from slotseg.methods.training_data import TrainingData, pack_samples
from slotseg.runs.records import Record
from slotseg.runs.run import Run

_PAIR_IMAGE_COUNT = 100
_RECORDED_PAIR_COUNT = 1500


class PairsRecord(NamedTuple):
    """The scores of validation pairs whose two points lie on objects."""

    points: dict[str, list[float]]
    """A sample of the pairs, in the columns `cosine`, `prior` and `same`."""
    auc: dict[str, float | None]
    """The area under the ROC curve of `cosine` and of `prior`, over all the pairs."""


PAIRS = Record("pairs", PairsRecord)


class SlotsMethod(MaskMethod[SlotsConfig]):
    """Trains, loads and scores one slot run."""

    task = "slots"
    config_type = SlotsConfig
    recipes: ClassVar = {"quick": build_quick_recipe} | {
        f"{dataset}/{row}": partial(build_slot_recipe, dataset, row)
        for dataset, rows in ROWS.items()
        for row in rows
    }

    @classmethod
    def open(cls, run: Run, hardware: Hardware) -> Self:
        """Opens `run`.

        Raises:
            SlotsegError: If it is no slot run, or needs a plug-in that is missing.
        """
        require_plugins(run)
        return super().open(run, hardware)

    def train_on_images(self, data: TrainingData) -> None:
        """Runs the unfinished stages on `data`."""
        SlotStages(self.config, self.run, self.hardware).train(data)

    def list_scoring_repositories(self) -> list[str]:
        """Returns the repository of LPIPS's backbone, if the decoder's images are scored."""
        is_scored = self.config.model.decoder.generates_images
        return self.config.training.lpips.list_repositories() if is_scored else []

    def load(self, settings: Mapping[str, Any]) -> SlotSegmenter:
        """Loads the trained model, with a user's dotted `settings`."""
        config = self.config.apply_inference_overrides(settings)
        return SlotSegmenter(self.run, config, self.hardware)

    def score_dataset(self, segmenter: SlotSegmenter, dataset: Dataset) -> SlotScores:
        """Scores the masks on `dataset`, and an image decoder's reconstructions and mixtures."""
        scores = score_masks(segmenter, dataset)
        if not self.config.model.decoder.generates_images:
            return scores
        images = pack_samples(dataset.subsample(MAX_IMAGES), segmenter.input_size)
        generation = score_generation(segmenter, images)
        return scores._replace(generation=generation._asdict() if generation else None)

    def save_validation_examples(self, segmenter: SlotSegmenter, dataset: Dataset) -> None:
        """Stores in the run what `report` shows of `dataset`: masks, decoded images and pairs."""
        super().save_validation_examples(segmenter, dataset)
        if self.config.model.decoder.generates_images:
            images = pack_samples(dataset.subsample(EXAMPLE_COUNT), segmenter.input_size)
            composer = Composer(segmenter, images)
            self.save_examples("reconstructions", composer.render_reconstructions())
            self.save_examples("mixtures", composer.render_mixtures(len(images), seed=0))
        if self.config.training.prior.kind == "predictive":
            self._save_pair_examples(segmenter, dataset)

    def _save_pair_examples(self, segmenter: SlotSegmenter, dataset: Dataset) -> None:
        protocol = get_protocol(dataset.protocol)
        evaluator = PairEvaluator(self.config, self.run, self.hardware, protocol, segmenter.reader)
        prior_maps = map(evaluator.render_prior_map, dataset.subsample(EXAMPLE_COUNT).samples)
        self.save_examples(
            "prior-maps",
            (resize_labels(prior_map, EXAMPLE_SIZE, EXAMPLE_SIZE) for prior_map in prior_maps),
        )
        pairs = evaluator.score_pairs(dataset.subsample(_PAIR_IMAGE_COUNT).samples)
        columns = {
            "cosine": pairs.cosine[pairs.on_objects],
            "prior": pairs.prior[pairs.on_objects],
            "same": pairs.same[pairs.on_objects],
        }
        stride = len(columns["same"]) // _RECORDED_PAIR_COUNT + 1
        points = {
            name: column[::stride].astype(float).round(3).tolist()
            for name, column in columns.items()
        }
        auc = {
            name: compute_roc_auc(columns[name], columns["same"]) for name in ("cosine", "prior")
        }
        self.run.save_record(PAIRS, PairsRecord(points, auc))
