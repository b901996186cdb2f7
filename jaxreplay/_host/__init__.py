"""Replay for Python loops."""
