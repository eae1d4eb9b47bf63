"""Decoding and resizing JPEG photos with NVIDIA DALI.

Order, crops and flips are still drawn here, so a run resumes and shards as it does without DALI.
"""

import threading
from contextlib import suppress
from typing import Any

import numpy as np
import simplejpeg
import torch

from bittrue.data import transforms
from bittrue.data.decode import is_plain_jpeg, open_image, orientation
from bittrue.data.images import EncodedStore, ImageSet
from bittrue.data.settings import DataSettings
from bittrue.data.threads import worker_count
from bittrue.data.views import Order, Views
from bittrue.errors import InputError
from bittrue.preprocessing import Preprocessing


class DaliViews(Views):
    """Hands DALI the upright, complete JPEGs, and leaves every other file to `Views`."""

    def __init__(
        self,
        images: ImageSet,
        preprocessing: Preprocessing,
        train: bool,
        settings: DataSettings,
        *,
        batch_size: int,
        device: torch.device,
    ) -> None:
        super().__init__(images, preprocessing, train, settings)
        if not isinstance(images.store, EncodedStore):
            raise InputError("These images are decoded already, so leave out --data-backend.")
        self._store, self._batch_size = images.store, batch_size
        self._threads = max(worker_count(settings.workers), 1)
        self._gpu = None
        if settings.data_backend == "dali-gpu":
            if device.type != "cuda":
                raise InputError("--data-backend dali-gpu needs a CUDA device. Try dali-cpu.")
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
        self._pipeline, self._lock = self._build(), threading.Lock()

    def load(self, order: Order) -> None:
        jobs = {slot: self._job(order[slot : slot + 1]) for slot in range(len(order.indices))}
        done = self._run({slot: job for slot, job in jobs.items() if job})
        for slot in jobs:
            if slot not in done:
                super().load(order[slot : slot + 1])
            elif self.random_crops and self.flipped(order.draws[slot]):
                order.pixels[slot] = transforms.mirror(done[slot])
            else:
                order.pixels[slot] = done[slot]

    def _job(self, order: Order) -> dict[str, np.ndarray] | None:
        """One image's bytes, and the region of it that fills the model's input."""
        with suppress(Exception):  # `Views` meets the same trouble, and reports it.
            data = self._store.encoded(int(self.images.rows[order.indices[0]]))
            image = open_image(data)
            if is_plain_jpeg(image) and orientation(image) == 1 and simplejpeg.is_jpeg(data):
                shape = (image.height, image.width)
                if self.random_crops:
                    box, scale = transforms.random_box(shape, order.draws[0].tolist()), np.ones(2)
                else:
                    size = transforms.covering_size(shape, self.preprocessing)
                    box = transforms.centred(size, *self.preprocessing.size)
                    scale = np.divide(shape, size)
                corners = np.cumsum([box[:2], box[2:]], axis=0) * scale
                start, end = corners.astype(np.float32)
                return {"jpeg": np.frombuffer(data, np.uint8), "start": start, "end": end}
        return None

    def _run(self, jobs: dict[int, dict[str, np.ndarray]]) -> dict[int, transforms.Picture]:
        if not jobs:
            return {}
        inputs = {key: [job[key] for job in jobs.values()] for key in ("jpeg", "start", "end")}
        with self._lock:
            try:
                (pictures,) = self._pipeline.run(**inputs)
                return dict(zip(jobs, np.array(pictures.as_cpu().as_array()), strict=True))
            except RuntimeError:
                # One bad file fails the batch and the pipeline. Singly, the sound ones pass.
                self._pipeline = self._build()
        if len(jobs) == 1:
            return {}
        singles = [self._run({slot: job}) for slot, job in jobs.items()]
        return {slot: picture for single in singles for slot, picture in single.items()}

    def _build(self) -> Any:
        try:
            from nvidia.dali import Pipeline, fn, types
        except ImportError:
            raise InputError("This data backend needs DALI: pip install 'bittrue[dali]'") from None
        filters = {
            "nearest": types.DALIInterpType.INTERP_NN,
            "bilinear": types.DALIInterpType.INTERP_LINEAR,
            "bicubic": types.DALIInterpType.INTERP_CUBIC,
        }
        pipeline = Pipeline(self._batch_size, self._threads, self._gpu, prefetch_queue_depth=1)
        with pipeline:
            pictures = fn.decoders.image(
                fn.external_source(name="jpeg"), device="cpu" if self._gpu is None else "mixed"
            )
            resized = fn.resize(
                pictures,
                size=self.preprocessing.size,
                roi_start=fn.external_source(name="start"),
                roi_end=fn.external_source(name="end"),
                interp_type=filters[self.preprocessing.interpolation],
            )
            pipeline.set_outputs(resized)
        pipeline.build()
        return pipeline
