"""The rewrites that `fuse` knows, a file each."""
