"""Other projects' kernels, unmodified. docs/conformance.md gives each one's contract and preconditions."""
