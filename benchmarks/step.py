"""The time and memory of a training step: bittrue beside float and other quantization libraries.

python benchmarks/step.py [resnet18 timm/vit_tiny_patch16_224 ...] [--cold] [--flat 500]
"""

import argparse
import copy
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import accumulate
from pathlib import Path
from statistics import geometric_mean, median
from unittest.mock import patch

import timm
import torch
import torchvision
from peers import PEERS
from torch import Tensor, nn

import bittrue

MODELS = ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0"]
WARM_UP_STEPS = {"cpu": 2, "cuda": 5}
STEPS_PER_TIMING = {"cpu": 1, "cuda": 5}  # A GPU's queue must stay full, as it does in training.
MIB = 2**20
COLUMNS = {
    "step_ms": "step ms",
    "step_vs_float": "/ float",
    "step_vs_peer": "/ fastest peer",
    "kept_mib": "kept MiB",
    "kept_vs_float": "/ float",
    "kept_vs_peer": "/ leanest peer",
    "peak_mib": "peak MiB",
    "peak_vs_float": "/ float",
}

Table = dict[str, dict]
"""For each tool, its figures or its `error`."""


def with_bittrue(model: nn.Module, images: Tensor, bits: str) -> nn.Module:
    q = bittrue.prepare(model, images, bits=bits).to(images.device)
    bittrue.calibrate(q, [images], calibration="minmax")
    return q.train()


def with_graphs(model: nn.Module, images: Tensor, bits: str) -> nn.Module:
    from bittrue.training.replay import Replayed

    return Replayed(with_bittrue(model, images, bits))


TOOLS = {
    "float": lambda model, images, bits: model,
    "compiled": lambda model, images, bits: torch.compile(model),
    "bittrue": with_bittrue,
    "bittrue-graphs": with_graphs,
    **PEERS,
}
CUDA_TOOLS = {"compiled", "bittrue-graphs"}


def float_model(name: str, options: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    """A model with random weights, and the batch that its batch norms have seen."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"))
    else:
        model = torchvision.models.get_model(name)
    images = torch.randn(options.batch_size, 3, options.image_size, options.image_size)
    images = images.to(options.device, memory_format=torch.channels_last)
    model.to(options.device, memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.ones_(module.weight)  # Some start at zero, which would switch a branch off.
    torch.optim.swa_utils.update_bn([images], model)
    return model, images


class Trainer:
    """One tool's copy of a model, with its optimizer and batch."""

    def __init__(self, tool: str, model: nn.Module, images: Tensor, bits: str, mixed: bool) -> None:
        self.model = TOOLS[tool](copy.deepcopy(model), images, bits)
        self.images, self.mixed, self.device = images, mixed, images.device.type
        self.labels = torch.arange(len(images), device=images.device) % 2
        trained = [each for each in self.model.parameters() if each.requires_grad]
        # The rate is tiny so that no tool's ranges can cross zero in a long run.
        self.optimizer = torch.optim.Adam(trained, lr=1e-8, foreach=True)

    def loss(self) -> Tensor:
        # CUDA graphs forbid the cache of cast weights, and no weight here is cast twice.
        with torch.autocast(self.device, torch.bfloat16, self.mixed, cache_enabled=False):
            return nn.functional.cross_entropy(self.model(self.images), self.labels)

    def step(self) -> Tensor:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def warm_up(self) -> "Trainer":
        losses = [self.step() for _ in range(WARM_UP_STEPS[self.device])]
        if not losses[-1].isfinite():
            raise RuntimeError("the loss is not finite")
        return self

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds_per_step(self, steps: int) -> float:
        start = self.now()
        for _ in range(steps):
            self.step()
        return (self.now() - start) / steps

    def kept_bytes(self) -> int:
        sizes = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()  # An output saved as itself would never be freed.

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        return sum(sizes.values())

    def peak_bytes(self) -> int:
        """The most tensor memory that a step holds, above what is held between steps."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            baseline = torch.cuda.memory_allocated()
            self.step()
            return torch.cuda.max_memory_allocated() - baseline
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        events.sort(key=lambda each: each.start_ns())
        return max(accumulate(each.nbytes() for each in events))

    def held_bytes(self) -> int:
        """All the memory that this process holds on the device."""
        if self.device == "cuda":
            return torch.cuda.memory_reserved()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return resident_pages * os.sysconf("SC_PAGE_SIZE")


def warm_trainer(tool: str, model: nn.Module, images: Tensor, bits: str) -> Trainer:
    """In mixed precision on a GPU, or in float32 for a peer that fails in it."""
    try:
        return Trainer(tool, model, images, bits, mixed=images.is_cuda).warm_up()
    except Exception as error:
        if not (images.is_cuda and tool in PEERS):
            raise
        print(f"{tool} fails in bfloat16: {described(error)}")
    return Trainer(tool, model, images, bits, mixed=False).warm_up()


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def compare(name: str, options: argparse.Namespace) -> Table:
    model, images = float_model(name, options)
    table, trainers = {}, {}
    for tool in options.tools:
        print(f"{name}: setting up {tool}", flush=True)
        try:
            trainer = warm_trainer(tool, model, images, options.bits)
            table[tool] = {"precision": "bfloat16" if trainer.mixed else "float32"}
            if tool != "bittrue-graphs":  # A replay works in a pool that neither measure sees.
                table[tool]["kept_mib"] = trainer.kept_bytes() / MIB
                table[tool]["peak_mib"] = trainer.peak_bytes() / MIB
            trainers[tool] = trainer
        except Exception as error:
            table[tool] = {"error": described(error)}
    steps = STEPS_PER_TIMING[options.device]
    # The tools take turns, so that a change in the machine's speed falls on all of them.
    rounds = [
        {tool: trainer.seconds_per_step(steps) for tool, trainer in trainers.items()}
        for _ in range(options.steps)
    ]
    for tool in trainers:
        table[tool]["step_ms"] = 1000 * median(each[tool] for each in rounds)
    add_ratios(table)
    return table


def add_ratios(table: Table) -> None:
    for measure, key in {"step": "step_ms", "kept": "kept_mib", "peak": "peak_mib"}.items():
        values = {tool: row[key] for tool, row in table.items() if key in row}
        best_peer = min((values[tool] for tool in values if tool in PEERS), default=None)
        for against, reference in {"float": values.get("float"), "peer": best_peer}.items():
            for tool in values if reference else ():
                table[tool][f"{measure}_vs_{against}"] = values[tool] / reference


def geometric_means(tables: list[Table]) -> Table:
    """Of the ratios that every model has: a mean over fewer models would not be comparable."""
    return {
        tool: {
            key: geometric_mean(table[tool][key] for table in tables)
            for key in COLUMNS
            if "_vs_" in key and all(key in table[tool] for table in tables)
        }
        for tool in tables[0]
    }


def bittrue_trainer(name: str, options: argparse.Namespace) -> Trainer:
    model, images = float_model(name, options)
    return Trainer("bittrue", model, images, options.bits, mixed=images.is_cuda)


def first_step_delay(name: str, options: argparse.Namespace) -> float:
    trainer = bittrue_trainer(name, options)
    first, *usual = (trainer.seconds_per_step(1) for _ in range(4))
    return first - median(usual)


def cold_compile_seconds(name: str, options: argparse.Namespace) -> float:
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process,
    ):
        return fresh_process.submit(first_step_delay, name, options).result()


def drift(name: str, options: argparse.Namespace) -> dict[str, float]:
    """The last tenth of a long run against its first tenth."""
    trainer = bittrue_trainer(name, options).warm_up()
    samples = [(trainer.seconds_per_step(1), trainer.held_bytes()) for _ in range(options.flat)]
    tenth = max(options.flat // 10, 1)
    return {
        measure: median(values[-tenth:]) / median(values[:tenth])
        for measure, values in zip(("time", "memory"), zip(*samples, strict=True), strict=True)
    }


def release() -> None:
    torch.compiler.reset()  # Compiled code holds on to its model.
    gc.collect()
    torch.cuda.empty_cache()


def show(title: str, table: Table, device: str) -> None:
    print(f"\n{title}\n{'':18}" + "".join(f"  {heading:>8}" for heading in COLUMNS.values()))
    for tool, row in table.items():
        cells = ""
        for key, heading in COLUMNS.items():
            figure = f"{row[key]:.{2 if '_vs_' in key else 1}f}" if key in row else "-"
            cells += f"  {figure:>{max(len(heading), 8)}}"
        fell_back = device == "cuda" and row.get("precision") == "float32"
        label = f"{tool} (float32)" if fell_back else tool
        print(f"{label:18}" + (f"  failed: {row['error']}" if "error" in row else cells))
    sys.stdout.flush()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help="torchvision names, or timm/NAME")
    add("--batch-size", type=int, default=16)
    add("--image-size", type=int, default=224)
    add("--bits", default="w8a8")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--tools", nargs="+", choices=TOOLS, help="default: all that suit the device")
    add("--steps", type=int, default=7, help="timings of each tool; on CUDA, of several steps each")
    add("--cold", action="store_true", help="also time bittrue's compilation from an empty cache")
    add("--flat", type=int, metavar="STEPS", help="also see whether bittrue slows down or grows")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    suited = [tool for tool in TOOLS if options.device == "cuda" or tool not in CUDA_TOOLS]
    wanted = options.tools or suited
    options.absent = [tool for tool in wanted if tool in PEERS and not PEERS[tool].installed]
    options.tools = [tool for tool in wanted if tool not in options.absent]
    return options


def main() -> None:
    options = parse_options()
    cpu = f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads"
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else cpu
    setting = (
        f"{options.bits}, batch {options.batch_size}, {options.image_size} pixels, "
        f"{hardware}, torch {torch.__version__}"
    )
    print(f"{setting}. Lower ratios are better.")
    if options.absent:
        print(f"Not installed, so skipped: {', '.join(options.absent)}")
    results = {"setting": setting, "absent": options.absent, "models": {}, "cold": {}, "flat": {}}
    for name in options.models:
        with redirect_stdout(sys.stderr):  # The peers' chatter stays out of the tables.
            results["models"][name] = compare(name, options)
        release()
        show(name, results["models"][name], options.device)
        if options.cold:
            seconds = results["cold"][name] = cold_compile_seconds(name, options)
            print(f"Compiling from an empty cache: {seconds:.1f} s")
        if options.flat:
            ratios = results["flat"][name] = drift(name, options)
            release()
            print(
                f"Last tenth of {options.flat} steps / first tenth: "
                f"time {ratios['time']:.2f}, memory {ratios['memory']:.2f}"
            )
        results["geometric_mean"] = geometric_means(list(results["models"].values()))
        if options.json:  # After each model, so that a run cut short keeps its figures.
            options.json.write_text(json.dumps(results, indent=2) + "\n")
    show("Geometric mean", results["geometric_mean"], options.device)


if __name__ == "__main__":
    main()
