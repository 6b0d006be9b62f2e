"""Without cameras, MASt3R's matches must be more confident than chance for two photos to count as overlapping."""

import pytest

from macsplat_ns.errors import InputError
from tests.reconstruction.room import photograph, reconstructed
from tests.reconstruction.stand_in import stand_in


def reconstruct_pair(match_weight, is_posed):
    views = [photograph(index, (192, 256)) for index in (2, 3)]
    return reconstructed(views, stand_in(views, has_faults=False, match_weight=match_weight), is_posed, refine=0)


@pytest.mark.parametrize("match_weight", [0.3, 0.95])
def test_a_pair_with_matches_of_chance_confidence_is_refused(match_weight):
    with pytest.raises(InputError, match="photo 1 and photo 2"):
        reconstruct_pair(match_weight, is_posed=False)


@pytest.mark.parametrize(("match_weight", "is_posed"), [(1.05, False), (0.3, True)])
def test_a_pair_with_confident_matches_or_given_cameras_is_accepted(match_weight, is_posed):
    assert len(reconstruct_pair(match_weight, is_posed).frames) == 2
