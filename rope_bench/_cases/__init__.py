"""What to run: cases, suites, and the plan for one backend. Nothing here imports torch."""
