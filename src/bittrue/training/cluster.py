"""The processes of a job, each with its device, and how they talk to each other."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bittrue.errors import InputError, RunError
from bittrue.graph.lean.precision import float32_gradients
from bittrue.graph.model import QuantizedModel
from bittrue.graph.operators.weighted import corrupts_memory
from bittrue.training.launch import launch, layout
from bittrue.training.replay import Replayed
from bittrue.training.settings import Hardware

if TYPE_CHECKING:
    from lightning.fabric import Fabric

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)


class Cluster:
    """Starts or joins the job. Each process of it runs the same program."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        accelerator, devices, nodes = layout(hardware)
        self.world_size = nodes * (devices if isinstance(devices, int) else len(devices))
        if hardware.sync_bn and self.world_size > 1 and accelerator == "cpu":
            raise InputError("sync_bn needs GPUs: PyTorch can't synchronize batch norm on CPUs.")
        self.fabric: Fabric | None = None
        if self.world_size > 1:
            self.fabric = launch(accelerator, devices, nodes)
            self.rank, self.device = self.fabric.global_rank, self.fabric.device
            # Flags and counts travel between the hosts, so that they never wait for a GPU.
            self._hosts: Any = dist.new_group(backend="gloo")
        else:
            index = 0 if isinstance(devices, int) else devices[0]
            self.rank = 0
            self.device = (
                torch.device("cuda", index) if accelerator == "cuda" else torch.device("cpu")
            )
        if accelerator == "cuda":
            torch.cuda.set_device(self.device)
        self.dtype = _dtype(hardware, self.device)

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes and prints."""
        return self.rank == 0

    def place(self, model: Model) -> Model:
        """Moves a model to this process's device and memory format, in place."""
        for tensor in model.to(self.device).parameters():
            tensor.data = self.place_images(tensor.data)
        for conv in model.modules():
            if isinstance(conv, nn.Conv2d):
                _avoid_corruption(conv)
        return model

    def place_images(self, images: Tensor) -> Tensor:
        is_last = self.hardware.memory_format == "nhwc" and images.ndim == 4
        order = torch.channels_last if is_last else torch.contiguous_format
        return images.to(self.device, non_blocking=True).contiguous(memory_format=order)

    def replicate(self, model: nn.Module) -> nn.Module:
        """The model as training calls it: with gradients averaged over processes."""
        if self.fabric is None:
            replays = self.hardware.cuda_graphs and self.device.type == "cuda"
            return Replayed(model) if replays and isinstance(model, QuantizedModel) else model
        if self.hardware.sync_bn:
            # Unlike torch's, this keeps the activation inside timm's BatchNormAct2d.
            from timm.layers import convert_sync_batchnorm

            convert_sync_batchnorm(model)
        return self.fabric.setup_module(model, move_to_device=False)

    def accumulating(self, replica: Any, enabled: bool) -> AbstractContextManager:
        return self.fabric.no_backward_sync(replica, enabled) if self.fabric else nullcontext()

    def autocast(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext() if self.hardware.precision == "auto" else float32_gradients()
        # Not Fabric's, which would round the images before the input quantizer sees them.
        return torch.autocast(self.device.type, self.dtype)

    def sum(self, values: Iterable[float]) -> list[float]:
        """Each value added up over all processes."""
        if self.fabric is None:
            return [float(value) for value in values]
        totals = torch.tensor(list(values), dtype=torch.float64)
        dist.all_reduce(totals, group=self._hosts)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        values = [value] * self.world_size
        if self.fabric:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def sees(self, path: Path) -> bool:
        """Whether a file exists. No process goes on to write it before all have looked."""
        seen = set(self.gather(path.exists()))
        if len(seen) > 1:
            raise InputError(f"Not every machine sees {path}. Resuming needs a shared folder.")
        return seen.pop()

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor by its mean over all processes."""
        for tensor in tensors if self.fabric else ():
            dist.all_reduce(tensor)
            tensor /= self.world_size

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor by the main process's."""
        for tensor in tensors if self.fabric else ():
            dist.broadcast(tensor, 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The span in which the processes work together; afterwards each is on its own.

        It chooses algorithms, and words the loss of a process or of memory.
        """
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        was_tuning = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = not self.hardware.deterministic
        if self.hardware.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The device ran out of memory. Lower batch_size; optimizer_batch_size keeps the "
                "total batch as it was."
            ) from error
        except RuntimeError as error:
            if self.fabric and (isinstance(error, dist.DistError) or "gloo" in str(error)):
                raise RunError(f"Rank {self.rank} lost another process of the job.") from error
            raise
        finally:
            torch.backends.cudnn.benchmark = was_tuning
            if self.hardware.deterministic:
                torch.use_deterministic_algorithms(was_deterministic)
            if self.fabric:
                # Gloo's threads abort the process if they are still at work when Python exits.
                dist.destroy_process_group(self._hosts)
                del self._hosts


def _avoid_corruption(conv: nn.Conv2d) -> None:
    """For the user's own modules. A prepared model's `Conv` sees to it itself."""
    if corrupts_memory(conv.kernel_size, conv.stride, conv.weight):
        conv.weight.data = conv.weight.data.flatten().view(conv.weight.shape)
        if _channels_first not in conv._forward_pre_hooks.values():
            conv.register_forward_pre_hook(_channels_first)


def _channels_first(conv: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (inputs[0].contiguous(),)


def _dtype(hardware: Hardware, device: torch.device) -> torch.dtype:
    if hardware.precision != "auto":
        return getattr(torch, hardware.precision)
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 and not hardware.loss_scale else torch.float16
