"""Storages choose how steps are kept."""
