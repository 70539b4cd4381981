"""From operands to one kind of call: a Backend, or a function."""
