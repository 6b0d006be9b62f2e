"""MASt3R's layers, from two photos to raw outputs."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.geometry.views import Pair
from macsplat_ns.network.mast3r.blocks import DecoderBlock, EncoderBlock, Mlp, grid_rope, layer_norm
from macsplat_ns.network.mast3r.dpt import Dpt, Hooks
from macsplat_ns.network.mast3r.sizes import PATCH, Sizes

DESCRIPTOR_LENGTH = 24

Image = Float[Tensor, "_ _ 3"]
Grid = Float[Tensor, "_ _ _"]


class RawNetwork(nn.Module, ABC):
    """MASt3R before its activations. `index` is the view, 0 or 1."""

    token_width: int

    @abstractmethod
    def forward(self, images: Pair[Image]) -> Pair[Hooks]:
        """From RGB in [0, 1]."""

    @abstractmethod
    def raw_points(self, index: int, hooks: Hooks) -> Float[Tensor, "height width 4"]:
        """A vector towards the point whose length is log(1 + distance), then log(confidence - 1)."""

    @abstractmethod
    def raw_descriptors(self, index: int, hooks: Hooks) -> Float[Tensor, "height width channels"]:
        """A descriptor of any length, then log(confidence)."""


class ViewHeads(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.dpt = Dpt(sizes, channels=4)
        self.head_local_features = Mlp(sizes.encoder_width + sizes.decoder_width, (DESCRIPTOR_LENGTH + 1) * PATCH**2)


class Mast3r(RawNetwork):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.token_width = sizes.decoder_width
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, sizes.encoder_width, PATCH, stride=PATCH)})
        self.enc_blocks = nn.ModuleList(
            EncoderBlock(sizes.encoder_width, sizes.encoder_heads) for _ in range(sizes.encoder_depth)
        )
        self.enc_norm = layer_norm(sizes.encoder_width)
        self.decoder_embed = nn.Linear(sizes.encoder_width, sizes.decoder_width)
        self.dec_blocks, self.dec_blocks2 = (
            nn.ModuleList(DecoderBlock(sizes.decoder_width, sizes.decoder_heads) for _ in range(sizes.decoder_depth))
            for _ in range(2)
        )
        self.dec_norm = layer_norm(sizes.decoder_width)
        self.downstream_head1, self.downstream_head2 = ViewHeads(sizes), ViewHeads(sizes)

    def forward(self, images: Pair[Image]) -> Pair[Hooks]:
        # On a CPU a batch gains nothing, and its layers are so large that the system clears fresh memory for each.
        if images[0].shape == images[1].shape and not images[0].is_cpu:
            first, second = self.encode(torch.stack(images))
        else:
            first, second = (self.encode(image[None])[0] for image in images)
        return self.decode((first, second))

    def encode(self, images: Float[Tensor, "batch _ _ 3"]) -> Float[Tensor, "batch rows columns width"]:
        # Starting in float32 keeps the residual stream in float32 under autocast.
        grid = self.patch_embed["proj"](2 * images.permute(0, 3, 1, 2) - 1).permute(0, 2, 3, 1).float()
        _, rows, columns, width = grid.shape
        rope = grid_rope(rows, columns, width // self.sizes.encoder_heads, grid.device)
        tokens = grid.flatten(1, 2)
        for block in self.enc_blocks:
            tokens = block(tokens, rope)
        return self.enc_norm(tokens).unflatten(1, (rows, columns))

    def decode(self, encoded: Pair[Grid]) -> Pair[Hooks]:
        head_width = self.sizes.decoder_width // self.sizes.decoder_heads
        first_rope, second_rope = (grid_rope(grid.shape[0], grid.shape[1], head_width, grid.device) for grid in encoded)
        first, second = (self.decoder_embed(grid).flatten(0, 1)[None].float() for grid in encoded)
        hooked_depths = (self.sizes.decoder_depth // 2, self.sizes.decoder_depth * 3 // 4)
        hooked = []
        for depth, (first_block, second_block) in enumerate(zip(self.dec_blocks, self.dec_blocks2, strict=True), 1):
            first, second = (
                first_block(first, second, first_rope, second_rope),
                second_block(second, first, second_rope, first_rope),
            )
            if depth in hooked_depths:
                hooked.append((first, second))
        hooked.append((self.dec_norm(first), self.dec_norm(second)))
        first_hooks, second_hooks = (
            (grid, *(pair[index][0].unflatten(0, grid.shape[:2]) for pair in hooked))
            for index, grid in enumerate(encoded)
        )
        return first_hooks, second_hooks

    def raw_points(self, index: int, hooks: Hooks) -> Float[Tensor, "height width 4"]:
        return self.heads(index).dpt(hooks)

    def raw_descriptors(self, index: int, hooks: Hooks) -> Float[Tensor, "height width channels"]:
        with torch.autocast(hooks[0].device.type, enabled=False):
            patches = self.heads(index).head_local_features(torch.cat([hooks[0], hooks[-1]], -1).float())
        rows, columns, _ = patches.shape
        pixels = patches.unflatten(2, (-1, PATCH, PATCH)).permute(0, 3, 1, 4, 2)
        return pixels.reshape(rows * PATCH, columns * PATCH, -1)

    def heads(self, index: int) -> ViewHeads:
        return (self.downstream_head1, self.downstream_head2)[index]
