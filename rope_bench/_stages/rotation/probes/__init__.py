"""Measurements that tell one wrong rotation from another."""
