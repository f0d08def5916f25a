"""Records a pretrained model's routing of a text, and counts each rank's rows with and without replicas.

torchrun --standalone --nproc-per-node 8 tools/examples/balance.py LICENSE
"""

import argparse
from pathlib import Path

import epccl
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

BAR, GAP, HEIGHT, MARGIN = 30, 8, 170, 40


@torch.no_grad()
def record(name: str, text: str, ranks: int, tokens: int) -> tuple[int, Tensor]:
    """Gives E, and ids of [layers, ranks, tokens, K]. Each rank's batch is the next piece of the text."""
    words = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    if len(words) < ranks * tokens:
        raise SystemExit(f"the text has {len(words)} tokens, and {ranks} ranks need {ranks * tokens}")
    model, layers = AutoModel.from_pretrained(name, dtype=torch.float32), []

    def note(router: torch.nn.Module, inputs: object, outputs: tuple[Tensor, ...]) -> None:
        (ids,) = (output for output in outputs if not output.is_floating_point())
        layers.append(ids.view(ranks, tokens, -1))

    for path, module in model.named_modules():
        if path.endswith(".router"):
            module.register_forward_hook(note)
    model(words[: ranks * tokens].view(ranks, tokens), use_cache=False)
    return model.config.num_local_experts, torch.stack(layers)


def rows_of_ranks(comm: epccl.Communicator, ids: Tensor, experts: int) -> Tensor:
    """As a dispatch counts them."""
    rows = epccl.dispatch(comm, ids.new_zeros(len(ids), 1), ids, experts=experts).counts.sum().cpu()
    everyone = [rows.clone() for _ in range(comm.size)]
    dist.all_gather(everyone, rows)
    return torch.stack(everyone).double()


def imbalance(rows: Tensor) -> Tensor:
    return rows.amax(-1) / rows.mean(-1)


def draw(panels: dict[str, Tensor]) -> str:
    """An SVG with a bar for each rank."""
    most, parts, left = max(float(rows.max()) for rows in panels.values()), [], MARGIN
    floor = MARGIN + 10 + HEIGHT
    for title, rows in panels.items():
        right, mean = left + len(rows) * (BAR + GAP) - GAP, floor - HEIGHT * float(rows.mean()) / most
        parts.append(
            f'<text x="{(left + right) / 2}" y="20" font-size="13">{title}: {imbalance(rows):.2f}</text>'
        )
        for rank, count in enumerate(rows.tolist()):
            x, height = left + rank * (BAR + GAP), HEIGHT * count / most
            parts += [
                f'<rect x="{x}" y="{floor - height:.1f}" width="{BAR}" height="{height:.1f}" fill="teal"/>',
                f'<text x="{x + BAR / 2}" y="{floor - 6}" fill="white">{count:.0f}</text>',
                f'<text x="{x + BAR / 2}" y="{floor + 14}">{rank}</text>',
            ]
        parts.append(f'<path d="M{left - 5} {mean:.1f}H{right + 5}" stroke="black" stroke-dasharray="4"/>')
        parts.append(f'<text x="{(left + right) / 2}" y="{floor + 30}">rows by rank, and their mean</text>')
        left = right + MARGIN
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="{floor + MARGIN}"'
    style = 'font-family="sans-serif" font-size="10" text-anchor="middle">'
    return "\n".join(
        [f"{head} {style}", '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a file")
    parser.add_argument(
        "--model",
        default="ibm-granite/granite-3.1-1b-a400m-instruct",
        help="a Granite MoE model, or its folder",
    )
    parser.add_argument("--tokens", type=int, default=256, help="of each rank")
    parser.add_argument("--picture", type=Path, help="draws the worst layer's rows into this SVG file")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    comm, found = epccl.Communicator(device="cpu"), [(0, torch.empty(0))]
    if comm.rank == 0:
        found = [record(args.model, args.text.read_text(), comm.size, args.tokens)]
    dist.broadcast_object_list(found)
    experts, layers = found[0][0], found[0][1][:, comm.rank]

    results = {"without replicas": torch.stack([rows_of_ranks(comm, ids, experts) for ids in layers])}
    for spares in 1, 2, 4:
        replicas = epccl.Replicas(comm, experts, spares)
        rows = [rows_of_ranks(comm, replicas.balance(ids), replicas.places) for ids in layers]
        results[f"each step, {spares} spare"] = torch.stack(rows)

    # As a server does: the first half of each batch makes the table, and the second half follows it.
    rows = []
    for earlier, later in (ids.chunk(2) for ids in layers):
        replicas, load = epccl.Replicas(comm, experts, 2), torch.zeros(experts, dtype=torch.int64)
        replicas.reroute(earlier, load=load)
        replicas.rebalance(load)
        rows.append(rows_of_ranks(comm, replicas.reroute(later), replicas.places))
    results["from earlier load, 2 spare"] = torch.stack(rows)

    if comm.rank == 0:
        print(f"the busiest rank's rows over the mean, in {len(layers)} layers")
        for title, counted in results.items():
            print(f"{title:28} mean {imbalance(counted).mean():.3f}, worst {imbalance(counted).max():.3f}")
        if args.picture is not None:
            worst = imbalance(results["without replicas"]).argmax()
            shown = "without replicas", "each step, 2 spare"
            args.picture.write_text(draw({title.capitalize(): results[title][worst] for title in shown}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
