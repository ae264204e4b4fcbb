"""Foresees what a piece of code costs on a platform and on a mesh."""
