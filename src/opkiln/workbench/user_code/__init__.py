"""Build and call the functions in users' own files, and let them stand in for an operator."""
