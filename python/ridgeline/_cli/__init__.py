"""The `ridgeline` command: benchmarks, the simulator and the trace tools."""
