"""Simulators run accelerator code on the host. What they share is here; each has a folder."""
