"""Scores as terminal text."""

from slotseg.reporting.terminal import format_finetuning_scores, format_scores, format_scores_csv


def test_mask_scores_omit_what_was_not_computed():
    scores = {"fg_ari": 50, "mbo": 40, "miou": 30, "segments": 3, "images": 2, "protocol": "coco"}
    scores |= {"ap50": 12.34, "ap": None, "generation": {"mse": 1, "lpips": None, "images": 2}}
    assert format_scores(scores).splitlines() == [
        "FG-ARI 50.0   mBO 40.0   mIoU 30.0   segments 3.0   (2 images, coco protocol)",
        "AP50 12.3",
        "MSE 1.0   (2 images)",
    ]


def test_finetuning_scores_omit_a_model_without_scores():
    text = format_finetuning_scores({"named_rightly": None}, {"named_rightly": 87.5}, "8 examples")
    assert text == "After   class accuracy 87.5\n(on 8 examples)"


def test_csv_scores_have_dotted_names():
    text = format_scores_csv({"ssim": 0.5, "lpips": None, "mean": {"ssim": [0.75, 0.25]}})
    assert text.splitlines() == ["metric,value", "ssim,0.5", "mean.ssim.1,0.75", "mean.ssim.2,0.25"]
