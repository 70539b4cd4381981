"""A suite, run against planted faults."""
