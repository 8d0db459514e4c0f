"""What lets models and other frameworks use the operators."""
