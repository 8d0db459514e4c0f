"""A user's own function, attached to one of the operators to be checked, timed or explained."""
