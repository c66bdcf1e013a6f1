"""`ridgeline bench`. Suites list cases; a case's workload makes operands, checks a result and names the peers."""
