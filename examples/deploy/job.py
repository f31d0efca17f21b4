"""Plain PyTorch that knows nothing of dsl-kernels: it pools padded queries, and searches."""

import torch
from torch.nn.functional import scaled_dot_product_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, length, documents = (32, 512, 100_000) if device == "cuda" else (2, 16, 100)

with torch.device(device), torch.inference_mode():
    tokens = torch.randn(batch, 12, length, 64, dtype=torch.bfloat16)
    is_text = torch.arange(length) < torch.randint(1, length, (batch, 1, 1, 1))
    corpus = torch.randn(documents, 12 * 64, dtype=torch.bfloat16)

    states = scaled_dot_product_attention(tokens, tokens, tokens, attn_mask=is_text)
    nearest = (states[:, :, 0].flatten(1) @ corpus.T).topk(10)

print("The first query's nearest documents:", nearest.indices[0].tolist())
