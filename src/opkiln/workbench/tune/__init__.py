"""Search a variant's parameters, and save the winner."""
