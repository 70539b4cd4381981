"""How a kernel is plugged in."""
