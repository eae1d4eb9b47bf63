"""Loading threads. Decoders release the GIL, and threads share one index and die together."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Result = TypeVar("Result")


def worker_count(workers: int | None) -> int:
    if workers is not None:
        return workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


@contextmanager
def thread_pool(workers: int) -> Iterator[ThreadPoolExecutor | None]:
    """Gives None for no workers. Leaving drops the jobs that have not started."""
    if not workers:
        yield None
        return
    pool = ThreadPoolExecutor(workers, "bittrue-loader", _use_one_core, (_openmp(),))
    try:
        yield pool
    finally:
        # No waiting: the garbage collector may close an abandoned loop from one of these threads.
        pool.shutdown(wait=False, cancel_futures=True)


def map_ahead(
    pool: ThreadPoolExecutor | None,
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    ahead: int,
) -> Iterator[Result]:
    """`map` in order, with at most `ahead` results waiting, so that memory stays bounded."""
    if pool is None:
        yield from map(function, jobs)
        return
    pending: deque[Future[Result]] = deque()
    for job in jobs:
        pending.append(pool.submit(function, job))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _use_one_core(openmp: ThreadpoolController) -> None:
    """Keeps this thread from starting a team. `torch.set_num_threads` would reach others too."""
    torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours.
    openmp.limit(limits=1)
