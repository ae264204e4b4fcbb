"""Every rule, under the name that `explain` gives it. One that covers more code comes earlier."""

from jax_softmax._fuse.rules import attention, filters, head, row_losses, row_sums, stored_softmax
from jax_softmax._fuse.rules.rule import Rule

RULES: dict[str, Rule] = {
    "attention": attention.find,
    "filter": filters.find,
    "chunked head": head.find,
    "row loss": row_losses.find,
    "stored softmax": stored_softmax.find,
    "row sum": row_sums.find,
}
