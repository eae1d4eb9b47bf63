"""The model that `--teacher` names, made to read the student's images and give its classes."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.errors import InputError
from bittrue.models.build import build_model
from bittrue.models.settings import ModelSettings
from bittrue.pipeline.classes import classes_of_outputs
from bittrue.pipeline.config import Config
from bittrue.pipeline.saved import open_checkpoint, preprocessing_of, shapes_of
from bittrue.pipeline.start import Start
from bittrue.preprocessing import Preprocessing


class Teacher(nn.Module):
    def __init__(
        self, model: nn.Module, own: Preprocessing, students: Preprocessing, outputs: list[int]
    ) -> None:
        """`outputs` has the teacher's output for each of the student's."""
        super().__init__()
        self.model, self.own, self.students, self.outputs = model, own, students, outputs
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self._as_own(images))[:, self.outputs]

    def _as_own(self, images: Tensor) -> Tensor:
        own, students = self.own, self.students
        if own == students:
            return images
        pixels = images * _by_channel(students.std, images) + _by_channel(students.mean, images)
        if own.channel_order != students.channel_order:
            pixels = pixels.flip(1)
        if len(own.mean) == 1:
            pixels = pixels.mean(1, keepdim=True)
        if own.size != students.size:
            pixels = F.interpolate(pixels, own.size, mode="bilinear", antialias=True)
        return (pixels - _by_channel(own.mean, images)) / _by_channel(own.std, images)


def open_teacher(config: Config, start: Start) -> Teacher | None:
    name = config.teaching.teacher
    if name is None or config.training.epochs == 0:
        return None
    if start.bits is None or config.training.distillation == 0:
        raise InputError("--teacher has no use with --bits float or --distillation 0.")
    if Path(name).expanduser().is_dir() or name.endswith(".safetensors"):
        q = open_checkpoint(name)
        outputs = _outputs_for(start, shapes_of(q)[1], q.classes)
        return Teacher(q, preprocessing_of(q), start.preprocessing, outputs)
    model = build_model(_settings(config, name))
    if not model.trained:
        raise InputError(f"The teacher {name} has no trained weights: give --teacher-pretrained.")
    outputs = _outputs_for(start, model.outputs, None)
    return Teacher(model.module, model.preprocessing, start.preprocessing, outputs)


def _settings(config: Config, arch: str) -> ModelSettings:
    """A hub model brings its preprocessing. The user's own reads images as the student does."""
    pretrained = config.teaching.teacher_pretrained
    if pretrained is None and ".py:" not in arch:
        return ModelSettings(arch=arch)
    return replace(config.model, arch=arch, pretrained=pretrained, num_classes=None, init=None)


def _outputs_for(start: Start, outputs: int, known: list[str] | None) -> list[int]:
    if start.classes and (names := known or classes_of_outputs(outputs, start.classes)):
        number = {name: index for index, name in enumerate(names)}
        for name in start.classes:
            if name not in number:
                raise InputError(f"The teacher does not know the class {name!r}.")
        return [number[name] for name in start.classes]
    if outputs != start.outputs:
        raise InputError(
            f"The teacher has {outputs} outputs and the model {start.outputs}. Fit it to these "
            "classes first with `bittrue train --bits float`, and name that run as the teacher."
        )
    return list(range(outputs))


def _by_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return torch.tensor(values, device=like.device).view(-1, 1, 1)
