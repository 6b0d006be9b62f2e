import numpy as np
import pytest

from macsplat_ns.depth import choice_kernels, cost_kernels
from macsplat_ns.depth.proposal_kernels import KEEP, NEIGHBOUR, OFFERS, SPREAD, THEIRS, propose
from macsplat_ns.depth.search import GROW, POLISH, Level
from macsplat_ns.jit import single

SIZE = 12, 20
SHIFT = 3  # cells, at an inverse depth of 1
ZOOM = 7  # texels to a cell. Odd, or a cell's centre would lie between two, and rounding would choose.
EVERYWHERE, NOWHERE = np.ones(SIZE, bool), np.zeros(SIZE, np.float32)
NO_PLANES, CENTRE = np.zeros((*SIZE, 3), np.float32), single([10, 6])


def side(colours, direction):
    photo = cost_kernels.pack(np.ascontiguousarray(colours), np.ones(colours.shape[:2], np.uint8))
    transfer = np.eye(3, dtype=single), single([direction * SHIFT, 0, 0])
    return cost_kernels.Side(
        photo, *transfer, *single([20, SHIFT, 0.1, 2]), single(np.zeros((3, 3))), CENTRE, *single([0, 0])
    )


def prices(offers, own, others):
    found, window = np.full((3, *SIZE, OFFERS), np.nan, single), Level(1, 2, [], 0.0, 0.0).window
    for turn, other in enumerate(others):
        sides = side(own, 1), side(other, -1)
        cost_kernels.price(
            offers, EVERYWHERE, *sides, NO_PLANES, NOWHERE, window, single(0.8), False, turn, len(others), found
        )
    return found[:2]


@pytest.fixture
def sweep():
    """Planes that face the camera, of which the eighth is right, with two photos."""
    offers = np.zeros((*SIZE, 3, OFFERS), single)
    offers[:, :, 0] = np.arange(1, OFFERS + 1) / 8
    own = np.random.default_rng(0).integers(0, 65536, (ZOOM * SIZE[0], ZOOM * SIZE[1], 3), np.uint16)
    return offers, own, np.roll(own, ZOOM * SHIFT, 1)


def test_only_the_true_plane_matches_and_none_does_outside_the_other_photo(sweep):
    offers, own, other = sweep
    costs, mismatches = prices(offers, own, [other])
    assert (costs[:, 2:12].argmin(-1) == 7).all()
    assert mismatches[:, 2:12, 7].max() < 0.05
    assert np.median(mismatches[:, 2:12, :7]) == pytest.approx(1, abs=0.05)
    assert (mismatches[:, -SHIFT:, 7] == 1).all()
    assert costs[:, -SHIFT:, 7] == pytest.approx(cost_kernels.OUTSIDE_COST)


def test_among_neighbours_the_one_that_agrees_counts_most(sweep):
    offers, own, other = sweep
    photos = [own[::-1], other, own]
    alone, (costs, mismatches) = np.stack([prices(offers, own, [each]) for each in photos]), prices(offers, own, photos)
    assert costs == pytest.approx(0.4 * alone[:, 0].min(0) + 0.6 * alone[:, 0].mean(0), abs=1e-5)
    assert (mismatches == alone[:, 1].min(0)).all()


def test_wild_planes_read_nothing_outside_the_photos(sweep):
    offers, own, other = sweep
    offers[..., :4] = [np.nan, np.inf, -1e30, 1e30]
    assert (prices(offers, own, [other])[0, :, 2:12, 4:].argmin(-1) == 3).all()


def test_bonds_carry_a_plane_over_a_doubtful_cell_but_not_into_unwanted_ones(sweep):
    offers, costs, wanted = sweep[0], np.ones((*SIZE, OFFERS), single), EVERYWHERE.copy()
    costs[..., 7], costs[5, 5, 15], wanted[:, 10:] = 0.5, 0.4, False
    costs[~wanted] = np.nan

    def chosen(bond):
        return choice_kernels.choose(
            offers, costs, wanted, np.full((2, *SIZE), bond, single), single(SHIFT), NO_PLANES, NOWHERE
        )

    assert chosen(0)[5, 5] == 15
    assert (chosen(0.2) == 7 * wanted).all()


@pytest.mark.parametrize("menu", [GROW, POLISH])
def test_a_borrowed_plane_is_the_same_plane_in_every_cell(menu):
    y, x = np.indices(SIZE)
    planes = single(np.dstack(np.broadcast_arrays(1 + 0.01 * x - 0.02 * y, 0.01, -0.02)))
    setting = *single([0.1, 2, SHIFT, 20]), single([0, 0]), single(np.eye(3)), CENTRE
    offers = propose(planes, NOWHERE + 1, 2 * planes, menu, *setting, np.random.default_rng(0))
    for slot in np.flatnonzero(np.isin(menu[:, 0], [KEEP, NEIGHBOUR, SPREAD, THEIRS])):
        assert offers[..., slot] == pytest.approx(planes * (2 if menu[slot, 0] == THEIRS else 1), abs=1e-5)
