"""Write new projects: a package with an operator, PHI kernels, or a PyTorch extension."""
