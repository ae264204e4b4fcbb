"""Recognises what a piece of a graph computes, whoever spelled it."""
