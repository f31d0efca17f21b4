"""Replays the decoding step of a fused model's `generate` as a CUDA graph.

loop        stands in for the model in transformers' own loop, and starts each step early
decoder     runs each step of one call, as a replay or in stock
learner     learns from stock's steps, as far as the call's `budget` allows
lessons     are what a model keeps between calls, all of it on the host
survey      sums up the Python state that a step depends on, and finds its tensors
fixed       gives the inputs and the cache's `layers` one address, and the sizes of a `floorplan`
trial       runs a step for the `scribe`, and checks the `program` that it writes against stock
rewrites    put our kernels into a program
replay      captures a program in a graph of `graphs`, and launches that for each token
"""
