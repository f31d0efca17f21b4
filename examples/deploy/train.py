"""Plain PyTorch that knows nothing of dsl-kernels: it trains an encoder on padded batches."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, length, width, vocabulary = (32, 512, 768, 32_000) if device == "cuda" else (2, 16, 24, 50)

torch.manual_seed(0)
with torch.device(device):
    embedding, head = torch.nn.Embedding(vocabulary, width), torch.nn.Linear(width, vocabulary)
    layer = torch.nn.TransformerEncoderLayer(width, 12, batch_first=True)
    model = torch.nn.ModuleList([embedding, layer, head]).bfloat16()
    tokens = torch.randint(vocabulary, (batch, length))
    is_padding = torch.arange(length) >= torch.randint(1, length, (batch, 1))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(3):
    logits = head(layer(embedding(tokens), src_key_padding_mask=is_padding))
    loss = F.cross_entropy(logits.flatten(0, 1), tokens.masked_fill(is_padding, -100).flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"Loss: {loss.item():.3f}")
