"""What runs in the child processes. It imports Triton, and neither PyTorch nor the rest of us."""
