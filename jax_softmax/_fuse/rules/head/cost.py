"""The estimate for a head: that of its row loss, with the products and the logits added."""

import math
from typing import NamedTuple

from jax_softmax._fuse.model import cost, meshes
from jax_softmax._fuse.model.cost import ByMode, Cost, Estimate, both
from jax_softmax._fuse.model.speeds import Speeds
from jax_softmax._fuse.rules.head.product import Product
from jax_softmax._ops.linear import chunks

# Each chunk reads and writes the kernel's float32 gradient. The product's arithmetic hides about
# this share of that, by the measured time of `linear_cross_entropy`.
_HIDDEN_BY_ARITHMETIC = 0.5
# A chunk has this many tokens for each feature. With fewer, that sum costs more than the chunk's
# own passes. With more, it gains little time for its memory.
_FEWEST_TOKENS, _MOST_TOKENS = 1, 4
_ONE_PASS = 2 / 3  # A read and a write of the logits, where two kernels read them twice.


class Chunking(NamedTuple):
    """A head in chunks. Memory is one device's, and time is that of all."""

    product: Product
    chunk_size: int
    devices: int

    @property
    def cut(self) -> chunks.Chunks:
        logits = self.product.logits
        tokens = -(-logits.x.size // logits.width // self.devices)
        return chunks.cut(tokens, self.token_bytes, self.chunk_size)

    @property
    def token_bytes(self) -> int:
        return self.product.logits.width * self.product.logits.x.dtype.itemsize

    def flops(self, tokens: int) -> float:
        """Of one product. Those in float32 take twice as long."""
        kernel = self.product.kernel
        return tokens * self.devices * math.prod(kernel.shape) * kernel.dtype.itemsize

    def products(self, count: int) -> Cost:
        """With `count` of them in training. Chunks that overlap compute some tokens twice."""
        _, size, number = self.cut
        chunk, total = size * self.token_bytes, 4 * math.prod(self.product.kernel.shape)
        adding = 2 * total * number * self.devices * (1 - _HIDDEN_BY_ARITHMETIC)
        flops = ByMode(1, count) * self.flops(size * number)
        return Cost(ByMode(0, adding), flops, ByMode(chunk, chunk + total))


def may_pay(logits_shape: tuple[int, ...]) -> bool:
    """A quick test, so that small losses cost no planning and get no note in `explain`."""
    return 4 * math.prod(logits_shape) >= cost.GIGABYTE


def best_chunking(product: Product, speeds: Speeds) -> Chunking | None:
    """None if a device has too few tokens to gain. More chunks may overlap less."""
    chunking, features = (
        Chunking(product, 0, meshes.devices(product.logits.source)),
        product.features,
    )
    limit = chunks.default_limit(chunking.token_bytes)
    limit = min(max(limit, _FEWEST_TOKENS * features), _MOST_TOKENS * features)
    tokens, size, number = chunking._replace(chunk_size=limit).cut
    # At best the logits and their gradient become one chunk.
    if number == 1 or (2 * tokens - size) * chunking.token_bytes < cost.GIGABYTE:
        return None
    sizes = range(limit, limit // 2, -chunks.PRODUCT_TILE)
    chunkings = (chunking._replace(chunk_size=size) for size in sizes)
    return min(chunkings, key=lambda chunking: chunking.products(3).time("training", speeds))


def estimate(chunking: Chunking, rows: Estimate, has_total: bool, is_one_pass: bool) -> Estimate:
    products = chunking.products(3 if has_total else 4)
    passes = rows.ours.bytes
    if not has_total:
        passes += ByMode(0, passes.forward)
    elif is_one_pass:
        passes = ByMode(passes.forward, passes.training * _ONE_PASS)

    logits = chunking.cut.tokens * chunking.token_bytes
    # XLA holds the logits' gradient beside them. A row loss spares that too, so it counts only
    # where the head holds less than a row loss would.
    gradient = logits * (products.memory.training < logits)
    beside = ByMode(rows.stock.memory.forward, max(rows.stock.memory.training, gradient))
    flops = ByMode(1, 3) * chunking.flops(chunking.cut.tokens)
    stock = Cost(rows.stock.bytes, flops, both(logits) + beside)
    return Estimate(stock, products._replace(bytes=products.bytes + passes))
