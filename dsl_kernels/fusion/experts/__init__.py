"""Replaces the method that sends each token through its chosen experts, whose weights are stacked.

What such code does depends on the router's ids, so it is traced with real ones, on a miniature of
the layer. Like a routine, it is then recognised by its results, and replaced whole.

    miniature        the small sizes that stand for the layer's
    tracing          a tape of the code for one choice of ids
    implementations  the code that stands for each of transformers' ways to run experts
    trial            finds the plan that gives the tape's values, for many choices of ids
    plan             how a call becomes one of the op
    site             serves eager calls
    compiled         serves calls that Dynamo traces
"""
