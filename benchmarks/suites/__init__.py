"""The suites, in the order of a run. A new one takes a file here and a name in this list."""

from benchmarks.suite import Suite
from benchmarks.suites import (
    attention,
    decode,
    distributions,
    fuse,
    linear,
    merge,
    models,
    options,
    sampling,
    softmax,
    tracing,
)

SUITES: dict[str, Suite] = {
    "models": models.SUITE,
    "attention": attention.SUITE,
    "decode": decode.SUITE,
    "fuse": fuse.SUITE,
    "linear": linear.SUITE,
    "distributions": distributions.SUITE,
    "sampling": sampling.SUITE,
    "options": options.SUITE,
    "merge": merge.SUITE,
    "softmax": softmax.SUITE,
    "tracing": tracing.SUITE,
}
