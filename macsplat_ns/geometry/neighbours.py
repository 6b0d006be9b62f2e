"""Pixels of two images whose descriptors are each other's nearest, found as in the MASt3R paper (arXiv 2406.09756)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

SEED_SPACING = 8
MAX_ROUNDS = 10
GROUP_SIZE = 256
# The (queries, candidates) scored at once: what fits a CPU's cache, and what keeps a GPU busy.
CPU_BLOCK = (256, 4096)
GPU_BLOCK = (4096, 16384)


@torch.no_grad()
def reciprocal_neighbours(
    first: Float[Tensor, "height width length"], second: Float[Tensor, "other_height other_width length"]
) -> tuple[Int[Tensor, "matches 2"], Int[Tensor, "matches 2"]]:
    """The (x, y) in each image of mutual nearest neighbours by dot product, in the first image's row-major order.

    Chains start on a grid in the first image and hop to the nearest pixel of the other image until they stand still.
    A pixel whose descriptor is not finite matches nothing.
    """
    descriptors = [image.flatten(0, 1).float() for image in (first, second)]
    finite = [values.isfinite().all(1) for values in descriptors]
    descriptors = [values.where(usable[:, None], 0) for values, usable in zip(descriptors, finite, strict=True)]
    to_second, to_first = _Search(descriptors[0], descriptors[1]), _Search(descriptors[1], descriptors[0])

    pixels = torch.arange(len(descriptors[0]), device=first.device).view(first.shape[:2])
    chains = pixels[SEED_SPACING // 2 :: SEED_SPACING, SEED_SPACING // 2 :: SEED_SPACING].flatten()
    previous = chains
    with torch.autocast(first.device.type, enabled=False):
        for _ in range(MAX_ROUNDS):
            previous, chains = chains, to_first(to_second(chains))
            if torch.equal(chains, previous):
                break
        in_first = chains[chains == previous].unique()
        in_second = to_second(in_first)

    keep = finite[0][in_first] & finite[1][in_second]
    return _coordinates(in_first[keep], first.shape[1]), _coordinates(in_second[keep], second.shape[1])


class _Search:
    """Nearest neighbours in one direction. Answers are remembered, so chains that have met or stopped cost nothing."""

    def __init__(self, queries: Float[Tensor, "queries length"], candidates: Float[Tensor, "count length"]) -> None:
        self.queries = queries
        self.answers = torch.full((len(queries),), -1, device=queries.device)
        self.last = len(candidates) - 1
        padding = candidates[-1:].expand(-len(candidates) % GROUP_SIZE, -1)
        self.candidates = torch.cat([candidates, padding])
        self.query_block, self.candidate_block = CPU_BLOCK if queries.is_cpu else GPU_BLOCK

    def __call__(self, pixels: Int[Tensor, " count"]) -> Int[Tensor, " count"]:
        unanswered = pixels[self.answers[pixels] < 0].unique()
        for start in range(0, len(unanswered), self.query_block):
            block = unanswered[start : start + self.query_block]
            self.answers[block] = self._nearest(self.queries[block])
        return self.answers[pixels]

    def _nearest(self, queries: Float[Tensor, "count length"]) -> Int[Tensor, " count"]:
        # One buffer for all blocks, because fresh memory costs a CPU as much as the products do.
        buffer = queries.new_empty(len(queries) * self.candidate_block)
        # amax is many times faster than argmax, so find the winning group by value and search only that for the index.
        best_of_groups = []
        for block in self.candidates.split(self.candidate_block):
            scores = torch.mm(queries, block.T, out=buffer[: len(queries) * len(block)].view(len(queries), -1))
            best_of_groups.append(scores.unflatten(1, (-1, GROUP_SIZE)).amax(2))
        group = torch.cat(best_of_groups, 1).argmax(1)
        finalists = self.candidates.unflatten(0, (-1, GROUP_SIZE))[group]
        place = finalists.mul_(queries[:, None]).sum(2).argmax(1)
        return (group * GROUP_SIZE + place).clamp_max(self.last)


def _coordinates(pixels: Int[Tensor, " count"], width: int) -> Int[Tensor, "count 2"]:
    return torch.stack([pixels % width, pixels // width], 1)
