"""The rotation, which every operation has."""
