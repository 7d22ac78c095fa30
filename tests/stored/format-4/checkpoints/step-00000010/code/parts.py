import torch

import gpt


@gpt.register("optimizer", "averaged")
class Averaged(torch.optim.SGD):
    def __init__(self, params, lr, limit: float = float("inf")):
        super().__init__(params, lr)
        self.count = 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.count += 1
        for p in self.param_groups[0]["params"]:
            mean = self.state[p].setdefault("mean", p.clone())
            mean += (p - mean) / self.count

    def train(self):
        for p, state in self.state.items():
            p.data, state["mean"] = state["mean"], p.data

    eval = train
