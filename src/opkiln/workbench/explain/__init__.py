"""Say why a kernel is slow: findings ranked by likely cost, each with its evidence and its fix."""
