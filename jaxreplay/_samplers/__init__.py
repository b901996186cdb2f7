"""Samplers choose which step is drawn. They never see the data."""
