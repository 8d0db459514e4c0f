"""A guest is a user's function that stands in for an operator, as `--with` gives one."""
