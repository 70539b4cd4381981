"""The stored results format."""
