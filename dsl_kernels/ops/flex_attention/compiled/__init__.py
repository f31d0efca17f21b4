"""FlexAttention inside `torch.compile`.

Dynamo turns a call into one higher-order node, and each of the user's functions into a small graph.
`script` serialises such a graph as text, and `higher_order` reads the node. The ops in `custom_ops`
replace the node, and run the text as if it were the user's function. So sizes may be dynamic, and a
compiled call uses the same kernels as an eager one.
"""
