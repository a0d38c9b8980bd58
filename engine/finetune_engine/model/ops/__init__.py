"""From a micro-batch to its summed loss, with as little arithmetic as gives the same gradients.

`packed` has no padding and computes shared prefixes once. `padded` keeps only the chunked head. `plain` is the model's
own forward, and the reference that `check` holds the others to.
"""
