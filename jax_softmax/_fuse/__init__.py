"""`fuse`: finds the softmaxes in a traced function, and gives to the kernels those that gain.

docs/architecture.md has a picture, the terms, and a walk through adding a rule.
"""
