"""Appending k and v to caches that hold history, whose lengths give the positions."""
