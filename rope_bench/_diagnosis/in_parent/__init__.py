"""The steps that may lose a worker or need a fresh one, and those that look at a whole run."""
