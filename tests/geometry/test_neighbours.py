import pytest
import torch
import torch.nn.functional as F

from macsplat_ns.geometry.neighbours import reciprocal_neighbours
from tests.recipe import DEVICES, GOLDENS, read_golden


def random_descriptors(height, width):
    return F.normalize(torch.randn(height, width, 24), dim=-1)


@pytest.mark.golden
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["warp", "slow"])
def test_matches_equal_the_authors(case, device):
    golden = read_golden(GOLDENS / "matching.npz", device)
    first, second = golden[f"{case}.desc1"] / 2048, golden[f"{case}.desc2"] / 2048
    with torch.autocast(device, torch.bfloat16):  # which must change nothing
        forward = torch.cat(reciprocal_neighbours(first, second), 1).tolist()
        backward = torch.cat(reciprocal_neighbours(second, first)[::-1], 1).tolist()
    assert forward == torch.cat([golden[f"{case}.xy1"], golden[f"{case}.xy2"]], 1).tolist()
    union = sorted(map(list, {tuple(match) for match in forward + backward}), key=lambda match: match[1::-1])
    assert union == torch.cat([golden[f"{case}.both_xy1"], golden[f"{case}.both_xy2"]], 1).tolist()


def test_every_seed_finds_its_copy_across_many_blocks():
    first = random_descriptors(141, 150)
    in_first, in_second = reciprocal_neighbours(first, first.roll((5, 9), (0, 1)))
    assert in_first.tolist() == [[x, y] for y in range(4, 141, 8) for x in range(4, 150, 8)]
    assert torch.equal(in_second, (in_first + torch.tensor([9, 5])) % torch.tensor([150, 141]))


def test_ties_go_to_the_first_pixel():
    matches = reciprocal_neighbours(torch.ones(70, 70, 24), torch.ones(75, 66, 24))
    assert [pixels.tolist() for pixels in matches] == [[[0, 0]], [[0, 0]]]


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_descriptors_that_are_not_finite_match_nothing_and_spoil_nothing(fault):
    first = random_descriptors(32, 32)
    second = first.clone()
    second[:16] = fault
    in_first, in_second = reciprocal_neighbours(first, second)
    assert (in_second[:, 1] >= 16).all()
    assert {(x, y) for x in (4, 12, 20, 28) for y in (20, 28)} <= set(map(tuple, in_first.tolist()))
    assert reciprocal_neighbours(first, torch.full_like(first, fault))[0].shape == (0, 2)


def test_an_image_too_small_for_a_seed_has_no_matches():
    assert reciprocal_neighbours(random_descriptors(3, 3), random_descriptors(16, 16))[0].shape == (0, 2)
