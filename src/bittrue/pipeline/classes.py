"""The head rule: which classes a model's outputs stand for, and whether its head fits them."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from bittrue.errors import InputError
from bittrue.training.scores import Score

if TYPE_CHECKING:
    from bittrue.models.build import FloatModel

# With fewer images than this, a sound model may score near chance by bad luck.
ENOUGH_TO_JUDGE = 10
WORDNET_ID = re.compile(r"n\d{8}")


def read_classes(file: str) -> list[str]:
    try:
        lines = Path(file).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Can't read the class names in {file!r} as UTF-8 text: {error}"
        ) from error
    names = [line.strip() for line in lines if line.strip()]
    if not names:
        raise InputError(f"{file} names no classes.")
    for name, times in Counter(names).most_common(1):
        if times > 1:
            raise InputError(f"{file} names the class {name!r} {times} times.")
    return names


def imagenet_classes(names: list[str]) -> dict[str, str]:
    """ImageNet's WordNet ids with their readable names, if all of `names` are among them."""
    if not all(map(WORDNET_ID.fullmatch, names)):
        return {}
    # This imports timm, which takes seconds that other models' commands need not spend.
    from bittrue.models.imagenet import imagenet_names, imagenet_wordnet_ids

    classes = dict(zip(imagenet_wordnet_ids(), imagenet_names(), strict=True))
    return classes if classes.keys() >= set(names) else {}


def classes_of_outputs(outputs: int, found: list[str]) -> list[str] | None:
    """What a head's outputs stand for, given the classes in the data. None if unknown."""
    if outputs == len(imagenet := imagenet_classes(found)):
        return list(imagenet)
    return found if len(found) == outputs else None


def name_outputs(outputs: int, known: list[str] | None, found: list[str]) -> list[str] | None:
    """The classes of a head that stays as it is: the `known` ones, or else by the head rule."""
    names = known or classes_of_outputs(outputs, found)
    if len(names or found) not in (0, outputs):
        raise InputError(
            f"The model has {outputs} outputs for {len(names or found)} classes. "
            "--classes FILE names what each output stands for."
        )
    return names


def choose_classes(
    model: "FloatModel",
    found: list[str],
    *,
    listed: list[str] | None,
    head: str,
    outputs: int | None,
) -> tuple[list[str] | None, bool]:
    """The class of each output, and whether the model's own head is kept.

    `found` are the classes in the data, `listed` those that the user named, and `outputs` the
    number of outputs that the user asked for.
    """
    may_keep = head != "new" and not model.new_head
    if may_keep and not listed and (names := classes_of_outputs(model.outputs, found)):
        return names, True
    names = listed or found
    if outputs and names:
        if outputs < len(names):
            raise InputError(f"num_classes is {outputs}, but there are {len(names)} classes.")
        names = names + [f"unused-{index}" for index in range(len(names), outputs)]
    if may_keep and len(names) in (0, model.outputs):
        return names or None, True
    if head == "keep":
        return name_outputs(model.outputs, listed, found), True
    if len(found) < 2:
        raise InputError(
            f"A new head needs images of at least two classes, a folder for each; found {found}."
        )
    return names, False


def require_better_than_chance(score: Score, outputs: int) -> None:
    chance = 100 / outputs
    if score.top1 is None or score.images < ENOUGH_TO_JUDGE:
        return
    if score.top1 < min(2 * chance + 2, chance + 15):
        raise InputError(
            f"The float model scores {score.top1:.1f}% on {score.images} images, near chance "
            f"({chance:.1f}%). The likely causes:\n"
            "  its outputs are in another order than the sorted folders: give --classes FILE\n"
            "  it expects other preprocessing: --image-size, --mean, --std, --channel-order\n"
            "  it was trained for other classes, or not at all: --head new, or --pretrained FILE\n"
            "--head keep goes on regardless."
        )
