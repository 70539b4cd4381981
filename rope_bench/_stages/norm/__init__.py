"""RMSNorm or LayerNorm of q and k, before the rotation or after it."""
