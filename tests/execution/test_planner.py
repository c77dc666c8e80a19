"""Plans are pure functions of a profile and a budget, so any machine can be tested here."""

import pytest

from karhunen._backend.profile import (
    GIB,
    GPU,
    MIB,
    HostMemory,
    apply_cgroup_limits,
    make_library_threaded_profile,
    make_worker_pool_profile,
)
from karhunen._execution.planner import (
    Budget,
    compute_default_budget,
    compute_min_block_bytes,
    plan_items,
    plan_pass,
    plan_symmetric_product,
)

THREADS = pytest.mark.parametrize("threads", [1, 8, 64])
PASSES = {  # Rows, bytes in the widest array's row, and bytes in a summary.
    "nystrom": (2_000_000, 4 * 2000, 8 * 2000 * 30),
    "nystrom, k = 200": (2_000_000, 4 * 2000, 8 * 2000 * 230),
    "narrow covariance": (10_000_000, 4 * 32, 8 * 32**2),
    "covariance": (500_000, 4 * 256, 8 * 256**2),
    "wide covariance": (200_000, 4 * 4000, 8 * 4000**2),
    "long rows": (20_000, 4 * 100_000, 0),
}


def make_default_budget(profile):
    return Budget(compute_default_budget(profile, lambda: 256 * GIB))


def assert_busy(plan, threads):
    assert 0.75 * threads <= plan.worker_count * plan.blas_threads <= threads


@pytest.mark.parametrize(
    ("threads", "free", "expected"),
    [(1, 256, 1), (8, 256, 2), (64, 256, 16), (64, 9, 4), (64, 0.5, 1)],
)
def test_the_host_budget_grows_with_the_threads_into_free_memory(threads, free, expected):
    assert (
        compute_default_budget(make_worker_pool_profile(threads), lambda: int(free * GIB))
        == expected * GIB
    )


@THREADS
@pytest.mark.parametrize("host", [make_worker_pool_profile, make_library_threaded_profile])
@pytest.mark.parametrize("work", PASSES)
@pytest.mark.parametrize("is_tight", [False, True])
def test_a_large_pass_keeps_the_cores_busy_inside_the_budget(threads, host, work, is_tight):
    profile, (_, row_bytes, _) = host(threads), PASSES[work]
    budget = Budget(GIB) if is_tight else make_default_budget(profile)
    plan = plan_pass(profile, budget, *PASSES[work])
    assert_busy(plan, threads)
    assert plan.worker_count * plan.block_size * compute_min_block_bytes(row_bytes) <= budget.blocks
    assert plan.block_size >= (64 if work == "long rows" else 256)


@THREADS
def test_exact_kernel_pca_keeps_the_cores_busy(threads):
    profile, n = make_worker_pool_profile(threads), 100_000
    product_bytes = 8 * n * 30
    plan = plan_symmetric_product(
        profile, budget := make_default_budget(profile), n, 34, 4, product_bytes
    )
    assert_busy(plan, threads)
    # BLAS's threads would not help with the exponentials.
    assert plan.worker_count >= 0.75 * threads
    assert plan.worker_count * (4 * plan.block_size**2 + product_bytes) <= budget.blocks
    assert plan.block_size >= 256


@THREADS
@pytest.mark.parametrize("item_bytes", [MIB, 200 * MIB])
def test_trials_keep_the_cores_busy(threads, item_bytes):
    plan = plan_items(make_worker_pool_profile(threads), GIB, 100_000, item_bytes, 16)
    assert_busy(plan, threads)
    assert plan.worker_count * plan.block_size * item_bytes <= GIB


@pytest.mark.parametrize("memory", [8 * GIB, 80 * GIB])
def test_a_gpu_gets_few_large_blocks(memory):
    budget = Budget(compute_default_budget(GPU, lambda: memory))
    assert budget.total == memory // 2
    n, row_bytes, summary_bytes = PASSES["nystrom"]
    plan = plan_pass(GPU, budget, n, row_bytes, summary_bytes)
    assert plan.worker_count == 1
    assert 128 * MIB <= plan.block_size * row_bytes <= budget.blocks / 4
    square = plan_symmetric_product(GPU, budget, 100_000, 34, 4, 8 * 100_000 * 30)
    assert square.worker_count == 1
    assert 32 * MIB <= 4 * square.block_size**2 <= budget.blocks / 4


def test_small_work_starts_no_threads():
    assert plan_pass(make_worker_pool_profile(64), Budget(GIB), 150, 32) == (150, 1, 1)


@pytest.mark.parametrize(
    ("membership", "directory", "names"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/one",
            "memory/jobs",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limit_counts_and_its_file_cache_is_free(
    tmp_path, membership, directory, names
):
    machine = HostMemory(total=256 * GIB, free=200 * GIB)
    assert apply_cgroup_limits(machine, tmp_path) == machine
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"2:cpu:/other\n{membership}\n")
    limit, usage, cache = names
    parent = tmp_path / "sys/fs/cgroup" / directory
    (parent / "one").mkdir(parents=True)
    (parent / "one" / limit).write_text("max\n")
    (parent / limit).write_text(f"{8 * GIB}\n")
    (parent / usage).write_text(f"{5 * GIB}\n")
    (parent / "memory.stat").write_text(f"anon 7\n{cache} {2 * GIB}\n")
    assert apply_cgroup_limits(machine, tmp_path) == (8 * GIB, 5 * GIB)
