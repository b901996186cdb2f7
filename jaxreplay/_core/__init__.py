"""Rings, states and the methods of a buffer."""
