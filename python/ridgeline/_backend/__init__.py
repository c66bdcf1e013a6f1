"""The `torch.compile` back end.

It rewrites Dynamo's own graph, since tracing that again would take longer than everything else here.
"""
