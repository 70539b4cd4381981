"""A kernel and a suite as ordinary tests: pytest examples/test_rope.py"""

from pathlib import Path

import rope_bench

test_rope = rope_bench.as_tests(f"{Path(__file__).parent}/torch_kernel.py:rope", suite="smoke")
