"""Attention over many small windows, as in Swin. Its time goes to reading and writing rows.

All of a window's scores for one head fit in a block's registers, 16 queries to a warp, so softmax
takes one step and neither pass needs scratch. A block keeps to one head and takes one window after
another, while the next is being copied. A mask that the windows share is read only once.
"""
