"""`python examples/models` runs all four examples. Each also runs alone, as a script."""

import encoder
import generation
import prefill
import search
from compare import compare

compare(generation.example(), encoder.example(), prefill.example(), search.example())
