"""What several operators share: checks, gradients, takeovers, and pointwise and row toolkits."""
