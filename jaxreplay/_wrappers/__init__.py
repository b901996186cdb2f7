"""Buffers made of other buffers."""
