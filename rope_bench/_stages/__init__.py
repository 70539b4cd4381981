"""An operation, and in a folder each, the stages that it is made of."""
