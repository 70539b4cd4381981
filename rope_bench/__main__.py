"""`python -m rope_bench`."""

from rope_bench._cli.app import main

main()
