"""`fuse(model, keep_logits=False)`: a model's output projection and its loss, with no logits.

The model's own `forward` runs, and its projection gives it a stand-in for the logits. So whatever
lies between the two, such as a shift, a scale or a soft cap, is followed and not recognised.

    site      finds the projection, and stands in for it during a training call
    deferred  notes what is done to the stand-in, and takes its loss in chunks
    dropped   is what the caller then finds in the place of the logits
"""
