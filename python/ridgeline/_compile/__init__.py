"""The `torch.compile` back end.

Its patterns rewrite AOTAutograd's functional graph, and Inductor fuses what they leave.
"""
