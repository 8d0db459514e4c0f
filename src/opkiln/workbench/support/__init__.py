"""These modules serve every tool: they parse names, pick workloads, and print tables and pages."""
