"""One folder for each operator or close family.

Its `__init__.py` holds the public function and the contract. Its variants are registered by a
module for each backend, or by one `variants.py` for all, and are imported on first use.
"""
