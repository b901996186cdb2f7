"""Checkpoints. The format is described in docs/checkpoints.md."""
