"""Embeds sentences with a pretrained transformer, its linear layers in ridgeline, and compares with PyTorch.

Needs torch and transformers. Exits with status 1 if the embeddings differ by more than the dtype explains.
"""

import argparse
import copy
import sys
from typing import Any

import torch
import transformers

import ridgeline as rl

SENTENCES = [
    "The kernel keeps the tensor cores busy while the next tile is loading.",
    "A GPU program overlaps its memory transfers with its matrix multiplications.",
    "We walked along the ridge until the sun went down.",
    "At dusk the hikers were still following the crest of the mountain.",
    "Add two eggs and whisk until the batter is smooth.",
]


class Linear(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a torch.nn.Linear, and for the activation after it."""

    def __init__(self, layer: Any, activation: Any = None) -> None:
        super().__init__()
        self.weight, self.bias, self.activation = layer.weight, layer.bias, activation

    def forward(self, x: Any) -> Any:
        return rl.linear(x, self.weight, self.bias, activation=self.activation)


def with_ridgeline(model: Any) -> Any:
    """Returns a copy in which every linear layer is ridgeline's, with BERT's GELU fused into the epilogue."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "BertIntermediate" and model.config.hidden_act == "gelu":
                setattr(parent, name, Linear(child.dense, "gelu"))
            elif isinstance(child, torch.nn.Linear):
                setattr(parent, name, Linear(child))
    return model


@torch.inference_mode()  # type: ignore[untyped-decorator]
def embed(model: Any, tokens: Any) -> Any:
    """Returns the mean of each sentence's token states, normalised to unit length."""
    states = model(**tokens).last_hidden_state.double() * tokens["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(states.sum(1), dim=-1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(arguments.device)
    model = transformers.AutoModel.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    model = model.to(arguments.device).eval()
    converted = with_ridgeline(model)
    ours, theirs = embed(converted, tokens), embed(model, tokens)
    exact = embed(model.double(), tokens)

    nearest = (ours @ ours.T).fill_diagonal_(-1).max(1)
    for sentence, similarity, other in zip(SENTENCES, nearest.values, nearest.indices, strict=True):
        print(f"{sentence}\n  {similarity:.2f}  {SENTENCES[other]}")
    our_error, their_error = (float((embeddings - exact).norm(dim=-1).max()) for embeddings in (ours, theirs))
    layers = sum(isinstance(module, Linear) for module in converted.modules())
    print(f"\n{layers} linear layers in ridgeline, {arguments.dtype} on {arguments.device}")
    print(f"distance from float64: ridgeline {our_error:.1e}, PyTorch {their_error:.1e}")
    return 0 if our_error <= 2 * their_error else 1


if __name__ == "__main__":
    sys.exit(main())
