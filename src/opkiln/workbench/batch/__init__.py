"""Judge the rows of a CSV file, on this machine or on a Ray cluster."""
