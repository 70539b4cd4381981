"""Readers for the formats that models come in. Each returns a `Reading`."""
