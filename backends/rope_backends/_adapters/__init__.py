"""Other projects' kernels, unmodified. docs/adapters.md gives what each one needs and takes."""
