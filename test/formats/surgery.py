"""PyTorch, Flax, transformers and huggingface_hub as the judges of conversions.

Usage: surgery.py <function> <argument>...   It prints the function's result as JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np

VOCABULARY, WIDTH, BLOCKS = 64, 1024, 48
TOKENS = np.arange(36).reshape(1, 6, 6)
SENTENCE = "the cat sat"


def torch_model(path):
    """Saves a network of 200 MB, and gives its output."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = {
        "embed": nn.Embedding(VOCABULARY, 8),
        "conv": nn.Conv2d(8, WIDTH, (3, 2)),
        "norm": nn.BatchNorm2d(WIDTH),
        **{f"dense{i}": nn.Linear(WIDTH, WIDTH) for i in range(BLOCKS)},
    }
    model = nn.ModuleDict(layers).eval()
    with torch.no_grad():
        for statistic in (model.norm.weight, model.norm.running_mean, model.norm.running_var):
            statistic.uniform_(0.5, 1.5)
        torch.save(model.state_dict(), path)
        x = model.norm(model.conv(model.embed(torch.tensor(TOKENS)).permute(0, 3, 1, 2))).mean((2, 3))
        for i in range(BLOCKS):
            x = x + torch.tanh(model[f"dense{i}"](x)) / 4
    return x[0].tolist()


def flax_output(path):
    import flax.linen as nn
    import orbax.checkpoint as ocp

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Conv(WIDTH, (3, 2), padding="VALID", name="conv")(nn.Embed(VOCABULARY, 8, name="embed")(tokens))
            x = nn.BatchNorm(use_running_average=True, name="norm")(x).mean((1, 2))
            for i in range(BLOCKS):
                x = x + nn.tanh(nn.Dense(WIDTH, name=f"dense{i}")(x)) / 4
            return x

    return Model().apply(ocp.PyTreeCheckpointer().restore(path), TOKENS)[0].tolist()


def logits_of(model, tokenizer):
    import torch

    with torch.no_grad():
        return model.eval()(**tokenizer(SENTENCE, return_tensors="pt")).logits[0, -1].float().tolist()


def language_model(directory):
    """Saves a Llama of 200 MB as `base` and `pickled`, and a LoRA in PEFT's layout as `adapter`.

    Gives the logits without the LoRA and with it, where it is applied to the activations.
    """
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    directory = Path(directory)
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", *SENTENCE.split()])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids"])
    sizes = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=8)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes))
    model.save_pretrained(directory / "base", max_shard_size="80MB")
    model.config.save_pretrained(directory / "pickled")
    torch.save(model.state_dict(), directory / "pickled" / "pytorch_model.bin")
    for name in ("base", "pickled"):
        tokenizer.save_pretrained(directory / name)
    plain = logits_of(model, tokenizer)

    rank, alpha, halves = 4, 8, {}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "up_proj", "down_proj")):
            a, b = torch.randn(rank, module.in_features) / 20, torch.randn(module.out_features, rank) / 20
            halves |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            module.register_forward_hook(lambda _, x, y, a=a, b=b: y + alpha / rank * x[0] @ a.T @ b.T)
    (directory / "adapter").mkdir()
    save_file(halves, directory / "adapter" / "adapter_model.safetensors")
    (directory / "adapter" / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": alpha}))
    return {"plain": plain, "adapted": logits_of(model, tokenizer)}


def load_folders(*paths):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def load(path):
        model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        logits = logits_of(model, AutoTokenizer.from_pretrained(path))
        return {"dtype": str(model.dtype), "logits": logits, "complaints": [str(one) for one in report.values() if one]}

    return [load(path) for path in paths]


def hub_download(name):
    """From HF_ENDPOINT, or in offline mode from the cache. Gives the file's path."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("acme/tiny", name)


def hub_download_all(pattern):
    """The same for a snapshot. Gives the name of the error, if there is one."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("acme/tiny", allow_patterns=pattern)
    except OSError as error:
        return type(error).__name__


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
