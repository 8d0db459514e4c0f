"""Pages that stand alone, and the comparison of two benchmark runs."""
