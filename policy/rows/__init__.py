"""What the row-wise ops share: the softmaxes, cross-entropy and the norms."""
