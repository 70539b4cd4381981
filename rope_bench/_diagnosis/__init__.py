"""From a failure to its cause, by measuring the kernel."""
