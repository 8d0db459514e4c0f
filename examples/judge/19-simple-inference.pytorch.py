# Under inference mode, autograd records nothing.
import torch


def solve(input, model, output):
    with torch.inference_mode():
        output.copy_(model(input))
