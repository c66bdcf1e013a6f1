"""`ridgeline bench`.

A suite lists cases. A case's workload makes the operands, checks the result and names the peers, which are
the other libraries that ridgeline is timed against.
"""
