"""Whole programs: drawn ones, libraries, meshes and the pipelines at real sizes."""
