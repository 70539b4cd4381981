"""Running one case and judging what came back."""
