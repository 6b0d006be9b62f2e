import torch

from macsplat_ns.network.memo import Memo, digest


def test_it_forgets_what_was_used_longest_ago():
    memo, computed = Memo(megabytes=1), []

    def recall(key):
        return memo.recall(key, lambda: computed.append(key) or [torch.full((100_000,), float(key[0]))])[0][0]

    assert [recall(key) for key in (b"a", b"b", b"a", b"c", b"a", b"b")] == [97, 98, 97, 99, 97, 98]
    assert computed == [b"a", b"b", b"c", b"b"]


def test_a_digest_knows_values_and_shape():
    values = torch.arange(6.0)
    assert digest(values) == digest(values.clone())
    assert len({digest(values), digest(values.view(2, 3)), digest(values + 1e-6)}) == 3
