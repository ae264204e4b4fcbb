"""What `fuse` keeps and how it decides, whichever rule applies."""
