"""Scaling a result, and rounding it to float8_e4m3fn."""
