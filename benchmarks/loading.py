"""Loading speed against torchvision's ImageFolder pipeline, on the same cores and photos.

python benchmarks/loading.py flowers [--small cifar10/train] [--index 1000000]
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from bittrue.data.loader import Loader
from bittrue.data.pack import pack
from bittrue.data.settings import DataSettings
from bittrue.data.splits import open_for_evaluation
from bittrue.data.threads import worker_count
from bittrue.preprocessing import Preprocessing

BATCH = 32
IMAGENET = Preprocessing()


def torchvision_loader(folder: Path, workers: int) -> DataLoader:
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET.mean, IMAGENET.std),
    ]
    photos = ImageFolder(folder, transforms.Compose(steps))
    return DataLoader(
        photos, BATCH, shuffle=True, num_workers=workers, drop_last=True, persistent_workers=True
    )


def own_loader(source: Path, workers: int, **options: object) -> Loader:
    settings = DataSettings(workers=workers, **{"cache_mb": 0} | options)
    images = open_for_evaluation(source)
    return Loader(images, IMAGENET, batch_size=BATCH, train=True, settings=settings)


def images_per_second(loader: Iterable, epoch: int) -> float:
    if isinstance(loader, Loader):
        loader.set_epoch(epoch)
    start = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)


def compare(folder: Path, scratch: Path, workers: int, epochs: int, dali: bool) -> None:
    packed = pack(folder, scratch / "photos.pack").path
    loaders = {
        "torchvision ImageFolder": torchvision_loader(folder, workers),
        "folders, no cache": own_loader(folder, workers),
        "folders, default cache": own_loader(folder, workers, cache_mb=DataSettings().cache_mb),
        "pack": own_loader(packed, workers),
    }
    if dali:
        loaders["folders, dali-cpu"] = own_loader(folder, workers, data_backend="dali-cpu")
    # Turn about, so that a busy moment slows all alike. The first epoch warms up.
    rounds = [[images_per_second(x, e) for x in loaders.values()] for e in range(epochs + 1)][1:]
    for column, name in enumerate(loaders):
        speed = median(row[column] for row in rounds)
        ratio = median(row[column] / row[0] for row in rounds)
        print(f"{name:26}{speed:8,.0f} images/s {ratio:6.2f}x")


def peak_mib(folder: Path, workers: int) -> float:
    loader = own_loader(folder, workers)
    for epoch in range(3):
        images_per_second(loader, epoch)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory_by_workers(folder: Path) -> None:
    for workers in (2, 16):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
            peak = fresh.submit(peak_mib, folder, workers).result()
        print(f"{workers:2} workers: {peak:,.0f} MiB at the peak")


def small_images(folder: Path) -> None:
    preprocessing = Preprocessing(size=(32, 32), crop_pct=1)
    loader = Loader(open_for_evaluation(folder), preprocessing, batch_size=128, train=True)
    for epoch, name in enumerate(("32 pixels, first epoch", "32 pixels, cached")):
        print(f"{name:26}{images_per_second(loader, epoch):8,.0f} images/s")


def indexing(count: int, scratch: Path) -> None:
    for first in range(0, count, 1000):
        folder = scratch / "names" / f"n{first:08}"
        folder.mkdir(parents=True)
        (folder / "0.JPEG").touch()
        for number in range(1, min(1000, count - first)):
            os.link(folder / "0.JPEG", f"{folder}/{folder.name}_{number}.JPEG")
    start = time.perf_counter()
    images = open_for_evaluation(scratch / "names")
    print(f"Indexed {len(images):,} file names in {time.perf_counter() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photos in class folders, with no splits")
    parser.add_argument("--workers", type=int, default=worker_count(None))
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--dali", action="store_true", help="also measure dali-cpu")
    parser.add_argument("--memory", action="store_true", help="also compare 2 and 16 workers")
    parser.add_argument("--small", type=Path, help="also load these 32-pixel class folders")
    parser.add_argument("--index", type=int, help="also index this many file names")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(args.folder, Path(scratch), args.workers, args.epochs, args.dali)
        if args.memory:
            memory_by_workers(args.folder)
        if args.small:
            small_images(args.small)
        if args.index:
            indexing(args.index, Path(scratch))


if __name__ == "__main__":
    main()
