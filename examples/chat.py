"""Chats with a pretrained language model. The only line that is ridgeline's is `rl.accelerate`."""

import argparse
import sys
import time
from collections.abc import Iterator

import torch
import transformers

import ridgeline as rl


def typed_messages() -> Iterator[str]:
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", nargs="*", help="what to say; by default, what you type")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quantize", choices=["fp8_e4m3", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens in an answer")
    arguments = parser.parse_args()

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {arguments.model}: {error}")
    if tokenizer.chat_template is None:
        parser.error(f"{arguments.model} has no chat template")
    rl.accelerate(model.to(arguments.device), quantize=arguments.quantize)

    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    chat = []
    for message in arguments.messages or typed_messages():
        chat.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        start = time.perf_counter()
        tokens = model.generate(
            **inputs.to(arguments.device), max_new_tokens=arguments.tokens, streamer=streamer
        )
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        print(f"({len(answer)} tokens in {time.perf_counter() - start:.2f} s)", file=sys.stderr)
        chat.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
    return 0


if __name__ == "__main__":
    sys.exit(main())
