"""What every layer shares: contracts, the registry, plans, errors, caches and compilers."""
