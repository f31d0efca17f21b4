"""Attention over many small windows, as in Swin, which is bound by reading and writing rows.

All of a window's scores for one head fit in a block's registers, at 16 queries per warp, so softmax
takes one step and neither pass needs scratch. A block handles one head, and computes one window
while it copies in the next. A mask that the windows share is read only once.
"""
