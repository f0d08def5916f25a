"""Whole models of transformers, sharded by epccl, against the same models in one process."""

import tempfile
from collections.abc import Iterator

import epccl
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from batches import DEVICE, RANK, RANKS
from epccl.transformers import from_pretrained
from examples import ROOT, run, run_for_framework
from transformers import core_model_loading

SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=16, num_hidden_layers=2, initializer_range=0.2)
SIZES.update(num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=2, pad_token_id=0)
CONFIGS = {
    "granite": transformers.GraniteMoeConfig(num_local_experts=8, **SIZES),
    # A tensor for each expert in its checkpoint, and fewer for the last rank.
    "mixtral": transformers.MixtralConfig(num_local_experts=7, **SIZES),
    # Biases, transposed matrices and a gate of its own.
    "gpt-oss": transformers.GptOssConfig(num_local_experts=7, head_dim=16, **SIZES),
}


@pytest.fixture
def folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as own:
        first = [own]
        dist.broadcast_object_list(first)
        yield first[0]
        dist.barrier()


def save(config: transformers.PretrainedConfig, folder: str) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    if RANK == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return model


@pytest.mark.parametrize(("name", "most"), [("granite", None), ("mixtral", None), ("gpt-oss", 16)])
def test_a_sharded_model_learns_and_generates_as_a_whole_one(
    name: str, most: int | None, nodes: int, folder: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    whole, loaded = save(CONFIGS[name], folder), {}
    each = -(-CONFIGS[name].num_local_experts // RANKS)
    mine = slice(RANK * each, (RANK + 1) * each)
    set_parameter = core_model_loading.set_param_for_module

    def spy(model: object, key: str, value: torch.Tensor, *rest: object) -> None:
        loaded[key] = len(value)
        set_parameter(model, key, value, *rest)

    monkeypatch.setattr(core_model_loading, "set_param_for_module", spy)
    group = dist.new_group()
    model = from_pretrained(folder, group, max_tokens=most)
    assert epccl.communicator(group).nodes == nodes
    assert max((size for key, size in loaded.items() if ".experts." in key), default=0) <= each

    prompts = torch.randint(1, 64, (RANKS, 1, 5), generator=torch.Generator().manual_seed(1))
    options = dict(max_new_tokens=3 + RANK, do_sample=False)
    tokens = model.generate(prompts[RANK].to(DEVICE), synced_gpus=True, **options)
    assert tokens.tolist() == whole.generate(prompts[RANK], **options).tolist()

    (sum(whole(prompt, labels=prompt).loss for prompt in prompts) / RANKS).backward()
    own = prompts[RANK].to(DEVICE)
    model.train()(own, labels=own).loss.backward()
    for key, parameter in model.named_parameters():
        expected = whole.get_parameter(key).grad
        grad = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).cpu()
        if ".experts." in key:
            expected = expected[mine]
        else:
            dist.all_reduce(grad := grad / RANKS)
        torch.testing.assert_close(
            grad, expected, rtol=1e-3, atol=1e-4, msg=lambda text, key=key: f"{key}: {text}"
        )


def test_what_cannot_be_sharded_is_refused(folder: str) -> None:
    save(transformers.GraniteMoeConfig(num_local_experts=6, **SIZES), folder)
    with pytest.raises(epccl.ArgumentError, match="none for the last"):
        from_pretrained(folder)
    dist.barrier()
    dense = {name: value for name, value in SIZES.items() if name != "num_experts_per_tok"}
    save(transformers.LlamaConfig(**dense), folder)
    with pytest.raises(epccl.ArgumentError, match="has no experts"):
        from_pretrained(folder)
    with pytest.raises(epccl.ArgumentError, match="^device_map "):
        from_pretrained(folder, device_map="auto")


def test_the_manuals_example(folder: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """With a small model in place of the hub's."""
    save(CONFIGS["granite"], folder)
    monkeypatch.setattr(
        "epccl.transformers.from_pretrained", lambda _, **options: from_pretrained(folder, **options)
    )
    prompt = dict(
        input_ids=torch.tensor([[1, 2, 3 + RANK]], device=DEVICE), max_new_tokens=2, min_new_tokens=2
    )
    assert run_for_framework("transformers", prompt=prompt)["tokens"].shape == (1, 5)


def test_the_program_that_generates_text(
    folder: str, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    """With a small model, whose words are its tokens' numbers."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if RANK == 0:
        template = "{{ messages[0].content }}"
        transformers.TokenizersBackend(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    whole, questions = save(CONFIGS["granite"], folder), ["5 6 7", "9"]
    options = ["--model", folder, "--dtype", "float32", "--tokens", "4"]
    monkeypatch.setattr("sys.argv", ["generate.py", *options, *questions])
    monkeypatch.setenv("LOCAL_RANK", "0")
    program = ROOT / "tools/examples/generate.py"
    run(program.read_text(), program, {"__name__": "__main__"})

    prompt = torch.tensor([list(map(int, questions[RANK % 2].split()))])
    tokens = whole.generate(prompt, max_new_tokens=4, do_sample=False)[0].tolist()
    assert capsys.readouterr().out == f"rank {RANK}: {' '.join(map(str, tokens))}\n"
