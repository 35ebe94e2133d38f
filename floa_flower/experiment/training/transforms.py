"""Data augmentation. A transform maps one standardized input to another."""

from collections.abc import Callable, Sequence

from floa_flower.validation import require_count, require_flag


def crop_and_flip(input_shape: Sequence[int], padding: int, flip: bool) -> Callable:
    """Return a random crop after `padding` pixels of padding and, if `flip`, a random horizontal flip."""
    from torchvision.transforms import v2

    require_count("padding", padding, at_least=0)
    require_flag("flip", flip)
    return v2.Compose([v2.RandomCrop(list(input_shape[-2:]), padding), v2.RandomHorizontalFlip(0.5 * flip)])
