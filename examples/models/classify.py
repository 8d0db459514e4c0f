"""Classify a picture with a pretrained ResNet-18, before and after `ok.accelerate`.

Usage: python classify.py PICTURE. It needs `timm`.
"""

import sys

import timm
import torch
from PIL import Image

import opkiln as ok

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
x = prepare(Image.open(sys.argv[1]).convert("RGB"))[None]
describe = timm.data.ImageNetInfo().index_to_description

with torch.no_grad():
    plain = model(x)[0].topk(5).indices.tolist()
    accelerated = ok.accelerate(model)(x)[0].topk(5).indices.tolist()

print("plain:", [describe(index) for index in plain])
print("accelerated:", [describe(index) for index in accelerated])
print("taken:", sorted({each.op for each in ok.acceleration_report(model) if each.taken}))
