from macsplat_ns.sfm.graph import choose_pairs


def test_good_pairs_share_out_the_photos():
    assert choose_pairs({(0, 1): 80.0, (1, 2): 100.0, (2, 3): 90.0, (0, 3): 1.0}) == ((2, 3), (0, 1))


def test_a_photo_is_used_twice_to_avoid_a_poor_pair():
    worth = {(0, 1): 100.0, (0, 2): 90.0, (0, 3): 80.0, (2, 3): 10.0}
    assert choose_pairs(worth) == ((0, 1), (0, 2), (0, 3))


def test_a_good_pair_is_kept_though_its_photos_also_serve_two_needy_ones():
    worth = {(0, 1): 100.0, (1, 2): 20.0, (0, 3): 15.0, (2, 3): 1.0}
    assert choose_pairs(worth) == ((0, 1), (1, 2), (0, 3))
