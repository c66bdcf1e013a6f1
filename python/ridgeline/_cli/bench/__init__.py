"""`ridgeline bench`. Suites list cases; a workload makes operands, checks a result and names the peers."""
