# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The usual DDP recipe: a torchvision data set, a DataLoader, default DDP and default Adam."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

dist.init_process_group("gloo")
transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.2860,), (0.3530,))])
images = datasets.FashionMNIST(sys.argv[1], transform=transform)
sampler = DistributedSampler(images)
layers = [nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for epoch in range(4):
    sampler.set_epoch(epoch)
    for batch, targets in DataLoader(images, batch_size=32, sampler=sampler):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), targets).backward()
        optimizer.step()
    print(f"[RANK {dist.get_rank()}] Epoch {epoch}", flush=True)

dist.destroy_process_group()
os._exit(0)  # Now and then, a thread of torch's aborts the process while Python shuts down.
