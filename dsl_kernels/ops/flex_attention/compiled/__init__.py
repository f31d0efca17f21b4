"""FlexAttention inside `torch.compile`.

Dynamo turns a call into one higher-order node, and each of its functions into a small graph.
`script` writes such a graph as text, `higher_order` reads the node, and `custom_ops` take its place
and run the text as the user's function would have run. So sizes may be dynamic, and a compiled call
has the kernels that an eager one has.
"""
