"""The rewrites that `fuse` knows, a file each. `all_rules.py` lists them."""
