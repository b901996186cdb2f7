"""Checkpoints. The format is described in docs/format.md."""
