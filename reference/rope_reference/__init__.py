"""The float64 oracle for rotary position embedding."""
