"""Simulators run accelerator code on the host. Each has a folder, and shares these modules."""
