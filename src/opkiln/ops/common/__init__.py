"""What several operators share: argument checks, gradient helpers and pointwise contracts."""
