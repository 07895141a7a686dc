"""Several processes on loopback against one. The cases are in tests/support/ranks.py and all_to_all_ranks.py.

A test has many cases, so that one set of processes serves them under pytest-xdist too.
"""

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from tests.support import all_to_all_ranks
from tests.support.models import assert_same
from tests.support.ranks import CASES
from tests.support.torchrun import torchrun


def test_two_processes_equal_one(tmp_path, subtests):
    torchrun(2, tmp_path, "-m", "tests.support.ranks")
    for name in CASES:
        for rank in (0, 1):
            with subtests.test(name, rank=rank):
                outcome = torch.load(tmp_path / f"{name}.{rank}.pt")
                assert not isinstance(outcome, str), outcome
                assert_same(*outcome)


def all_but(*left_out):
    return [name for name in all_to_all_ranks.CASES if name not in left_out]


def run_all_to_all(n_ranks, folder, subtests, names, gpu=False):
    torchrun(n_ranks, folder, "-m", "tests.support.all_to_all_ranks", *names, gpu=gpu)
    for name in names:
        for rank in range(n_ranks):
            with subtests.test(name, rank=rank, n_ranks=n_ranks):
                outcome = (folder / f"{name}.{rank}.txt").read_text()
                assert outcome == "passed", outcome


def test_all_to_all_over_four_and_two_processes_equals_one(tmp_path, subtests):
    """The two load the checkpoint that the four saved."""
    run_all_to_all(4, tmp_path, subtests, all_but("compiled", "compiled_ranks_that_differ", "load"))
    run_all_to_all(2, tmp_path, subtests, all_but("save"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "names", [["plain", "a_rank_has_no_tokens", "a_rank_receives_nothing", "fsdp", "save", "load"], ["compiled"]]
)
def test_all_to_all_over_nccl_with_one_rank(tmp_path, subtests, names):
    run_all_to_all(1, tmp_path, subtests, names, gpu=True)
