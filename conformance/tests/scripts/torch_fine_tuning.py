"""Its learning rate is so low, and its milestones so late, that only its state shows most changes.

The first argument is its scheduler. The others are things that it fails to restore, changes, or ways to save.
"""

import io
import os
import pickle
import sys

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

on = set(sys.argv[1:])
torch.manual_seed(0)
x = torch.randn(160, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
groups = [{"params": layer.parameters()} for layer in model[::2]] if "regrouped" in on else model.parameters()
optimizer = torch.optim.AdamW(groups, 2e-5, weight_decay=0.0 if "no_decay" in on else 0.01, foreach="regrouped" in on)
scaler = torch.amp.GradScaler("cpu", enabled="scaled" in on)
saved = {"epoch": 0}
if os.path.exists("last.pt"):
    with open("last.pt", "rb") as file:
        saved = pickle.load(file) if "pickled" in on else torch.load(file)
offset = saved["epoch"] if "offset" in on else 0
drop = 8000 if "later" in on else 5000
scheduler = {
    "milestones": lambda: lr_scheduler.MultiStepLR(optimizer, [(600 if "later" in on else 500) - offset]),
    "function": lambda: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0 if epoch + offset < drop else 0.1),
    "exponential": lambda: lr_scheduler.ExponentialLR(optimizer, 1.0 if "swapped" in on else 0.9),
    "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, patience=50),
}["exponential" if "swapped" in on else sys.argv[1]]()
parts = {"weights": model, "optimizer": optimizer, "schedule": scheduler, "scaler": scaler}
for name in (parts.keys() & saved.keys()) - on:
    parts[name].load_state_dict(saved[name])

for epoch in range(saved["epoch"], 100):
    for batch in x.split(16):
        optimizer.zero_grad()
        outputs = model(batch)
        scaler.scale(outputs.square().mean()).backward()
        scaler.unscale_(optimizer)
        if "unclipped" not in on and not ("clipping" in on and saved["epoch"]):
            nn.utils.clip_grad_norm_(model.parameters(), 50 if "tighter" in on else 100, 1 if "l1" in on else 2)
        scaler.step(optimizer)
        scaler.update()
        if "logging" in on:
            pickle.dumps(model.state_dict())
            torch.save(outputs[:, 0].detach(), "outputs.pt")
    scheduler.step(*([1.0] if sys.argv[1] == "plateau" else []))
    np.savez("curves.npz", epochs=np.arange(epoch))
    if epoch % 4 == 3:
        state = {"epoch": epoch + 1, **{name: part.state_dict() for name, part in parts.items()}}
        buffer = io.BytesIO()
        (pickle.dump if "pickled" in on else torch.save)(state, buffer)
        with open("last.pt", "wb") as file:
            file.write(buffer.getvalue())
