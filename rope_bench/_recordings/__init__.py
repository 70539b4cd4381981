"""Judges q or k as it was recorded before and after a rotation: in a dump, or in a live model."""
