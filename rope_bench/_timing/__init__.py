"""Timing one case."""
