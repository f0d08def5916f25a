"""Generates text with a model whose experts are spread over the ranks, on GPUs or on the CPU.

torchrun --standalone --nproc-per-node 2 tools/examples/generate.py
"""

import argparse
import os

import epccl.transformers
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

QUESTIONS = [
    "What is the capital of France?",
    "Name three planets.",
    "Why is the sky blue?",
    "What is 6 times 7?",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS, help="the ranks take one each, in turn")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="or a folder")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    args = parser.parse_args()

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # or "nccl", with a GPU for each rank
    model = epccl.transformers.from_pretrained(args.model, dtype=args.dtype)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    question = args.questions[dist.get_rank() % len(args.questions)]
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
        model.device
    )
    # A rank that has finished goes on running the model, since the others need its experts.
    tokens = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False, synced_gpus=True)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"rank {dist.get_rank()}: {question} {answer}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
