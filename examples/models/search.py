"""An exact nearest-neighbour search by cosine similarity: one matrix product and one top-k."""

from __future__ import annotations

import torch
from compare import DEVICE, TOY, Example, compare
from torch import Tensor
from torch.nn.functional import normalize

QUERIES, DOCUMENTS = (4, 2000) if TOY else (256, 1_000_000)
WIDTH, NEIGHBOURS = 768, 100


def example() -> Example:
    torch.manual_seed(0)
    documents = normalize(torch.randn(DOCUMENTS, WIDTH, dtype=torch.bfloat16, device=DEVICE))
    queries = normalize(torch.randn(QUERIES, WIDTH, dtype=torch.bfloat16, device=DEVICE))

    def run() -> tuple[Tensor, Tensor]:
        return (queries @ documents.T).topk(NEIGHBOURS)

    def check(stock: tuple[Tensor, Tensor], routed: tuple[Tensor, Tensor]) -> str:
        """Many similarities tie in bfloat16, and top-k may return any of the tied documents."""
        similarities, found = routed
        assert torch.equal(similarities, stock[0]), "the similarities differ"
        assert torch.equal((queries @ documents.T).gather(1, found), similarities), "wrong document"
        assert found.sort().values.diff().all(), "a document was found twice"
        return "the same similarities, bit for bit, from distinct documents that have them"

    title = f"{QUERIES} queries find their {NEIGHBOURS} nearest of {DOCUMENTS:,} documents"
    return Example(title, run, check)


if __name__ == "__main__":
    compare(example())
