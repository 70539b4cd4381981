"""Everything that is made from stored results. Nothing here measures."""
