"""MASt3R's transformer blocks, with their linear layer and position embedding."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"

ROPE_BASE = 100.0

Tokens = Float[Tensor, "batch tokens width"]
OtherTokens = Float[Tensor, "batch other_tokens width"]


def suits_onednn(values: Tensor) -> bool:
    """On AMD's CPUs with AVX-512, PyTorch's default of MKL is half as fast."""
    return HAS_ONEDNN and values.is_cpu and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


class Linear(nn.Linear):
    def forward(self, input: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        if suits_onednn(input):
            return super().forward(input.to_mkldnn()).to_dense()
        return super().forward(input)


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding in two dimensions: half of each head turns with the row, and half with the column."""

    cos: Float[Tensor, "tokens channels"]
    signed_sin: Float[Tensor, "tokens channels"]

    def rotate(self, heads: Float[Tensor, "*batch tokens channels"]) -> Float[Tensor, "*batch tokens channels"]:
        """Of a head's four quarters, the first turns with the second and the third with the fourth."""
        partners = heads.unflatten(-1, (2, 2, -1)).flip(-2).flatten(-3)
        return torch.addcmul(heads * self.cos, partners, self.signed_sin).to(heads.dtype)


@cache  # never evicted, because a CUDA graph may hold the tables' addresses
def grid_rope(rows: int, columns: int, head_width: int, device: torch.device) -> Rope:
    """For a grid's tokens in row-major order."""
    positions = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    quarter = head_width // 4
    angles = positions[:, :, None] * ROPE_BASE ** (-torch.arange(quarter) / quarter)
    cos, sin = angles.to(device).cos(), angles.to(device).sin()
    return Rope(torch.stack([cos, cos], 2).flatten(1), torch.stack([-sin, sin], 2).flatten(1))


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


class Mlp(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, 4 * inputs)
        self.fc2 = nn.Linear(4 * inputs, outputs)

    def forward(self, values: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        if suits_onednn(values):  # the hidden layer stays in oneDNN's own memory
            return self.fc2(F.gelu(self.fc1(values.to_mkldnn()))).to_dense()
        return self.fc2(F.gelu(self.fc1(values)))


def attend(queries: Tokens, keys: OtherTokens, values: OtherTokens, rope: Rope, key_rope: Rope, heads: int) -> Tokens:
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (queries, keys, values))
    attention = onednn_attention if HAS_AVX512 and suits_onednn(q) else F.scaled_dot_product_attention
    return attention(rope.rotate(q), key_rope.rotate(k), v).transpose(1, 2).flatten(2)


def onednn_attention(
    queries: Float[Tensor, "batch heads tokens width"],
    keys: Float[Tensor, "batch heads other_tokens width"],
    values: Float[Tensor, "batch heads other_tokens width"],
) -> Float[Tensor, "batch heads tokens width"]:
    """A head at a time, so that its scores stay in the cache."""
    outputs, scaled = [], queries * queries.shape[-1] ** -0.5
    for q, k, v in zip(scaled.flatten(0, 1), keys.flatten(0, 1), values.mT.flatten(0, 1), strict=True):
        weights = F.linear(q.to_mkldnn(), k.to_mkldnn()).softmax(-1)
        outputs.append(F.linear(weights, v.to_mkldnn()).to_dense())
    return torch.stack(outputs).view(queries.shape)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)

    def forward(self, tokens: Tokens, rope: Rope) -> Tokens:
        queries, keys, values = self.qkv(tokens).chunk(3, -1)
        return self.proj(attend(queries, keys, values, rope, rope, self.heads))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.projq = Linear(width, width)
        self.projk = Linear(width, width)
        self.projv = Linear(width, width)
        self.proj = Linear(width, width)

    def forward(self, tokens: Tokens, other: OtherTokens, rope: Rope, other_rope: Rope) -> Tokens:
        return self.proj(attend(self.projq(tokens), self.projk(other), self.projv(other), rope, other_rope, self.heads))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = layer_norm(width)
        self.attn = SelfAttention(width, heads)
        self.norm2 = layer_norm(width)
        self.mlp = Mlp(width, width)

    def forward(self, tokens: Tokens, rope: Rope) -> Tokens:
        tokens = tokens + self.attn(self.norm1(tokens), rope)
        return tokens + self.mlp(self.norm2(tokens))


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = layer_norm(width)
        self.attn = SelfAttention(width, heads)
        self.norm2 = layer_norm(width)
        self.norm_y = layer_norm(width)
        self.cross_attn = CrossAttention(width, heads)
        self.norm3 = layer_norm(width)
        self.mlp = Mlp(width, width)

    def forward(self, tokens: Tokens, other: OtherTokens, rope: Rope, other_rope: Rope) -> Tokens:
        tokens = tokens + self.attn(self.norm1(tokens), rope)
        tokens = tokens + self.cross_attn(self.norm2(tokens), self.norm_y(other), rope, other_rope)
        return tokens + self.mlp(self.norm3(tokens))
