import threading

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from macsplat_ns.threads import side_by_side, without_blas_threads


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_work_is_shared_keeps_its_order_and_may_share_work_itself(two_threads):
    both = threading.Barrier(2, timeout=30)

    def work(first):
        both.wait()
        return side_by_side(pow, [first, first + 1], [2, 2])

    assert side_by_side(work, [1, 3]) == [[1, 4], [9, 16]]


def test_workers_start_no_threads_of_their_own_and_leave_torch_its_own(two_threads):
    assert side_by_side(lambda _: torch.get_num_threads(), range(4)) == [1] * 4
    assert torch.get_num_threads() == 2


def test_numpy_gets_its_threads_back():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    np.linalg.inv(np.eye(2))
    if not counts():
        pytest.skip("this numpy has no OpenBLAS")
    with threadpool_limits(2, "blas"):
        with without_blas_threads():
            assert counts() == {1}
        assert counts() == {2}
