"""A correct language model's training, in the sizes that benchmark_commands.py asks for. It resumes by itself."""

from __future__ import annotations

import argparse
import os

import torch
from torch import nn

WIDTH, BATCH, STEPS, SAVE_EVERY = 32, 8, 2000, 20


class Model(nn.Module):
    def __init__(self, vocabulary: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.rnn(self.embedding(ids))[0]
        for block in self.blocks:
            hidden = hidden + torch.tanh(block(hidden)) / len(self.blocks)
        return self.head(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("layers", 2), ("length", 32), ("vocabulary", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--fused", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, first = Model(options.vocabulary, options.layers), 0
    optimizer = torch.optim.AdamW(model.parameters(), fused=options.fused)
    if os.path.exists("last.pt"):
        first, weights, state = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(first, STEPS):
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(options.vocabulary, (BATCH, options.length + 1), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        if (step + 1) % SAVE_EVERY == 0:
            torch.save([step + 1, model.state_dict(), optimizer.state_dict()], "last.pt")


if __name__ == "__main__":
    main()
