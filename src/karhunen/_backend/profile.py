"""A device's profile (threads, tile size and operation costs), and the host's memory limit.

All device-dependent constants are here. Costs are in *flops*: the time of one float32
operation inside a large matrix product. They were timed on a CPU. The GPU profile overrides only
what follows from the design of the hardware, and has not been measured.
"""

import time
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class DeviceProfile:
    """Plain numbers, so that every plan is a pure function of a profile and a budget."""

    threads: int
    """The cores that a call may use."""

    max_workers: int
    """How many blocks may be worked on at once. It is 1 where the library has its own threads."""

    tile_bytes: int
    """The size of block that runs fastest: about the cache on a host, and huge on a GPU."""

    is_gpu: bool = False

    # Costs, in flops

    read_flops: float = 20
    """To read one entry of a stored matrix."""

    file_read_flops: float = 200
    """To read one entry from a file or on a cluster."""

    sparse_slowdown: float = 10
    """How many dense entries can be multiplied in the time of one stored sparse entry."""

    kernel_entry_flops: float = 80
    """The elementwise part of one kernel entry, after its inner product."""

    sparse_kernel_entry_flops: float = 500
    """One kernel entry between sparse rows."""

    costly_kernel_entry_flops: float = 2000
    """One entry of a kernel that no matrix product gives, such as the laplacian."""

    eigh_cubic_flops: float = 25
    """The float64 eigendecomposition of an n × n matrix costs this times n³ ..."""

    eigh_square_flops: float = 2e4
    """... plus this times n² ..."""

    eigh_linear_flops: float = 0
    """... plus this times n, for the operations that cannot run in parallel."""

    launch_flops: float = 1e5
    """The fixed cost of one array operation."""

    partial_eigh_fraction: float = 0
    """The fraction of the eigenpairs up to which `leading_eigh` gains by finding no others."""

    lanczos_step_flops: float = 6e8
    """The fixed cost of one step of block Lanczos, which is mostly Python's."""

    orthogonalisation_flops: float = 300
    """Orthogonalising a block of w vectors of length n costs this times n·w²."""

    ritz_flops: float = 2000
    """The Ritz pairs of a step with w vectors cost this times w³."""

    threaded_flops: float = 2e7
    """The minimum work for which several worker threads are faster than one."""

    long_routine_flops: float = 1e10
    """The minimum work for BLAS's own threads, which spin on the workers' cores afterwards."""

    # Costs of operations on stacks of small matrices, in microseconds

    launch_microseconds: float = 1
    """The fixed cost of one array operation."""

    entry_microseconds: float = 2e-4
    """One float64 entry of an elementwise operation."""

    small_eigh_microseconds: tuple[float, float, float] = (10, 0.04, 1e-4)
    """One n × n eigendecomposition in a stack: a constant, and the factors of n² and n³."""

    # Sizes at which one method overtakes another

    small_entries: int = 20_000
    """Entries up to which LAPACK's own decomposition beats any preparation."""

    tall_svd_aspect: int = 8
    """The ratio of rows to columns from which an SVD by matrix products beats the library's."""

    gram_svd_entries: int = 20_000
    """Entries up to which one float64 Gram matrix is the fastest float32 SVD at any such ratio."""

    householder_fraction: float = 0.3
    """The fraction of columns above which a QR of all beats Gram-Schmidt on those alone."""

    dense_column_fraction: float = 0.07
    """The fraction of stored entries from which a dense XᵀX on one thread beats a sparse one."""

    stacked_lanczos_size: int = 80
    """For stacked matrices, the rows per requested eigenvalue from which Lanczos beats `eigh`."""

    exact_repulsion_points: int = 2500
    """The points up to which t-SNE sums all pairs faster than it interpolates on a grid."""

    callable_diagonal_rows: int = 128
    """The rows given to a user's kernel function at once, when only the diagonal is needed."""

    min_landmark_count: int = 32
    """The landmarks up to which the time of a Nyström fit is mostly its fixed cost."""

    has_costly_steps: bool = False
    """Whether a Lanczos step can cost more than its product, so that few wide blocks are faster."""

    bandwidth_bound_entries: float = float("inf")
    """Entries from which saving a pass over memory repays a synchronization or a fused kernel."""

    # Monte Carlo. The seed blocks decide which draws a seed gives, so they must not be retuned.

    banded_seed_block_bytes: int = 4 * MIB
    """The scratch of the banded trials that share a seed."""

    dense_seed_block_bytes: int = 8 * MIB
    """The scratch of the dense trials that share a seed."""

    banded_chunk_entries: int = 2**14
    """The length of the vectors on which the banded recurrences run fastest."""


@cache
def make_worker_pool_profile(threads: int) -> DeviceProfile:
    """A CPU library whose elementwise functions use one thread, so it gets one worker per core."""
    return DeviceProfile(
        threads, max_workers=threads, tile_bytes=4 * MIB, partial_eigh_fraction=0.08
    )


@cache
def make_library_threaded_profile(threads: int) -> DeviceProfile:
    """A CPU library that spreads each operation over the cores by itself."""
    return DeviceProfile(threads, max_workers=1, tile_bytes=4 * MIB * max(threads, 2))


GPU = DeviceProfile(
    threads=1,
    max_workers=1,
    tile_bytes=GIB,
    is_gpu=True,
    read_flops=80,
    eigh_cubic_flops=75,
    eigh_linear_flops=5e8,
    launch_flops=5e8,
    lanczos_step_flops=3e10,
    min_landmark_count=512,
    has_costly_steps=True,
    launch_microseconds=10,
    tall_svd_aspect=2,
    gram_svd_entries=2**20,
    householder_fraction=1,  # A stacked QR is a loop.
    stacked_lanczos_size=12,
    exact_repulsion_points=20_000,
    callable_diagonal_rows=2048,
    bandwidth_bound_entries=2**25,
    banded_seed_block_bytes=256 * MIB,
    dense_seed_block_bytes=512 * MIB,
    banded_chunk_entries=2**21,
)


# For each version of Linux's control groups: the directory under the mount, the files of the limit
# and of the usage, and the entry of memory.stat for file cache that can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class HostMemory(NamedTuple):
    """The host's total and free memory in bytes, within any container's limit."""

    total: int
    free: int


def get_host_memory() -> HostMemory:
    """Return the host's memory. It is cached for a second, because reading it is slow."""
    return _read_host_memory(int(time.monotonic()))


@lru_cache(maxsize=1)
def _read_host_memory(_second: int) -> HostMemory:
    import psutil

    machine = psutil.virtual_memory()
    return apply_cgroup_limits(HostMemory(machine.total, machine.available), Path("/"))


def apply_cgroup_limits(machine: HostMemory, root: Path) -> HostMemory:
    """Lower the machine's figures to the limits of this process's control group and its parents."""
    membership = root / "proc/self/cgroup"
    total, free = machine
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_entry = _CGROUP_FILES[controller]
        group_path = PurePosixPath(group.lstrip("/"))
        for level in (group_path, *group_path.parents):
            directory = root / "sys/fs/cgroup" / controller / level
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                lines = (directory / "memory.stat").read_text().splitlines()
                statistics = dict(map(str.split, lines))
            except (OSError, ValueError):  # The level is not mounted, or its limit is "max".
                continue
            total = min(total, limit)
            free = min(free, limit - usage + int(statistics.get(cache_entry, 0)))
    return HostMemory(total, free)
