"""ImageNet-1k's classes, in the order of a model's outputs."""

from timm.data import ImageNetInfo

IMAGENET_CLASSES = 1000


def imagenet_wordnet_ids() -> list[str]:
    """n01440764, n01443537, ..."""
    return list(ImageNetInfo().label_names())


def imagenet_names() -> list[str]:
    """tench, goldfish, ... These are for reading only: "crane" and "maillot" occur twice."""
    return [lemmas.split(",")[0] for lemmas in ImageNetInfo().label_descriptions()]
