"""Writes `model.pt2`, a package of masked attention and top-k, and `inputs.pt` for `serve.cpp`."""

import torch
import torch.nn.functional as F

import dsl_kernels

WIDTH, HEADS, VOCABULARY = 1024, 8, 50_000


class NextTokens(torch.nn.Module):
    """One attention layer over padded prompts, and the 50 likeliest tokens after each."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, tokens):
        query, key, value = self.project(self.embed(tokens)).unflatten(2, (3, HEADS, -1)).unbind(2)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        mask = (places <= places[:, None]) & (tokens != 0)[:, None, None]
        heads = (each.transpose(1, 2) for each in (query, key, value))
        last = F.scaled_dot_product_attention(*heads, mask)[:, :, -1].flatten(1)
        return tuple(torch.topk(F.linear(last, self.embed.weight), 50))


if __name__ == "__main__":
    model = NextTokens().to("cuda", torch.bfloat16)
    tokens = torch.randint(1, VOCABULARY, (8, 2048), device="cuda")
    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=8192)}
    program = torch.export.export(model, (tokens,), dynamic_shapes=(sizes,))
    dsl_kernels.package(program, "model.pt2")
    torch.save([tokens[:3, :1500].cpu()], "inputs.pt")
