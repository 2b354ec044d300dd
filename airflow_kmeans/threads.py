"""Distributes NumPy calls over the worker's cores, in blocks that are independent of the number of cores."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

_MAX_THREADS = 8
_MIN_PARALLEL_BLOCKS = 4
_THREAD_NAME_PREFIX = "kmeans_blocks"


@cache
def _inspect_blas() -> tuple[ThreadpoolController, int]:
    """Return the BLAS controller and its thread count, which follows the cores and `OMP_NUM_THREADS`."""
    blas = ThreadpoolController().select(user_api="blas")
    return blas, min(_MAX_THREADS, max((library["num_threads"] for library in blas.info()), default=1))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Restrict BLAS to the calling thread. Its idle threads spin, which slows other threads and embedded ClickHouse."""
    with _inspect_blas()[0].limit(limits=1):
        yield


def map_blocks(function: Callable[[slice], Result], row_count: int, block_size: int) -> list[Result]:
    """Return the results of `function` for consecutive slices of `block_size` out of `row_count` rows, in order."""
    blocks = [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]
    if len(blocks) < _MIN_PARALLEL_BLOCKS:
        return [function(block) for block in blocks]
    thread_count = _inspect_blas()[1]
    if thread_count == 1 or threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        return [function(block) for block in blocks]
    with limit_blas_threads(), ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX) as pool:
        return list(pool.map(function, blocks))
