"""Visual question answering with a trained run."""

from slotseg.api.options import PathLike, resolve_run
from slotseg.core.errors import SlotsegError
from slotseg.core.hardware import select_hardware
from slotseg.io.entries import SingleInput
from slotseg.io.sources import Source
from slotseg.methods.vqa.method import VqaMethod


def ask(run: PathLike, image: SingleInput, question: str, *, device: str = "auto") -> str:
    """Answers a question about one image.

    Args:
        run: A finished run of a vqa recipe, or "slots-scenes".
        image: A path, an array of shape (height, width, 3), or a PIL image.
        question: Text in the vocabulary of the run's training questions.
        device: "auto", "cpu", "cuda" or "mps".

    Returns:
        The most probable of the answers that occur in the training data.

    Raises:
        SlotsegError: `run` is of another task, `image` holds several images, or `question` is
            empty or has an unknown word.
    """
    source = Source(image)
    if len(source) > 1:
        raise SlotsegError(f"The input holds {len(source)} images. Ask about one.")
    (source_image,) = source
    method = VqaMethod.open(resolve_run(run), select_hardware(device))
    return method.answer_question(source_image.pixels, question)
