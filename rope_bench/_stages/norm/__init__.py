"""RMSNorm of q and k, before the rotation."""
