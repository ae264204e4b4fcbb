"""What the tests force each CUDA schedule on."""

# Rows lie along axis 1. Each schedule gets an aligned shape and one that is not, and span a tile.
SHAPES = {
    "online": [(7, 1024), (7, 9001, 3)],
    "span": [(1501, 8), (301, 7, 3), (7, 11, 1601)],
    "warp": [(133, 64), (133, 197)],
    "block": [(9, 2048), (9, 1501)],
    "block_cluster": [(7, 16384), (7, 30001)],
    "staged": [(7, 8192), (7, 20001)],
    "cluster": [(7, 32768), (7, 50257)],
    "split": [(7, 65536), (2001, 333)],
    "stream": [(133, 64), (7, 140001)],
    "stream_cluster": [(7, 32768), (7, 50257)],
    "two_pass": [(7, 65536), (7, 300001)],
    "columns": [(7, 21, 1096), (7, 1501, 35)],
    "columns_cluster": [(7, 1024, 72), (7, 8009, 3)],
    "columns_two_pass": [(7, 4096, 40), (7, 2001, 5)],
}

# What runs in place of a schedule that holds rows, when there is only a summary to take.
STREAMING_TWIN = {
    **dict.fromkeys(["warp", "block", "staged"], "stream"),
    **dict.fromkeys(["block_cluster", "cluster"], "stream_cluster"),
    "split": "two_pass",
}
