"""What every tool needs: users' names for things, workloads, toolchains, tables and pages."""
