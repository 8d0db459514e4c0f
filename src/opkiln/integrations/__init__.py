"""Run the operators inside existing PyTorch models, through `opkiln.accelerate`."""
