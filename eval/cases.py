"""What the speed benchmark measures. The first contender of a case is ours; the others are its peers."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from hf_swa import Pattern
from hf_swa.cache.state import BatchState
from hf_swa.kernels.spec import AttentionSpec
from hf_swa.runtime.attachment import ModelAttention
from hf_swa.runtime.attention import attention
from hf_swa.runtime.spans import SpanPlan
from hf_swa.spec.layers import LayerSpec, resolve

from .contenders import build, longformer, native, patched, quarter_of_heads, random_quarter, roberta, twin
from .timing import Trial, call, check_agreement, fullest_batch, generation, lora_step, prompts


def attention_layer(pattern: Pattern, keys: torch.Tensor, backend: str, inv_freq: torch.Tensor | None = None) -> Any:
    """One layer's attention by itself, for unpadded rows in the shape of `keys`."""
    rows, heads, length, _ = keys.shape
    spec = AttentionSpec(
        resolve(pattern, [LayerSpec(None, kv_heads=heads)])[0], pattern.sinks, None if inv_freq is None else "inv_freq"
    )
    model = ModelAttention((spec,), (spec.to_json(),), {"inv_freq": inv_freq}, backend)
    before = BatchState.empty(rows, pattern.sinks, 0, keys.device)
    plan = SpanPlan(model, before.advance(length, None, None)[0], before)
    return lambda *x, **options: attention(SimpleNamespace(layer_idx=0), *x, None, swa_plan=plan, **options)[0]


class Case(NamedTuple):
    name: str
    figures: tuple[str, ...]
    trials: dict[str, Trial]
    repeats: int = 1
    warm_up: bool = False
    shown: tuple[str, ...] = ()  # the figures that go into the docs

    def showing(self, *figures: str) -> "Case":
        return self._replace(shown=figures)


@dataclass
class Bench:
    device: str
    backend: str
    tiny: bool  # small models and lengths, to test the benchmark itself

    def size(self, tokens: int) -> int:
        return max(tokens // 128, 2) if self.tiny else tokens

    def prompts(self, *lengths: int) -> dict[str, torch.Tensor]:
        return prompts([self.size(length) for length in lengths], self.device)

    def ragged(self, rows: int, longest: int) -> dict[str, torch.Tensor]:
        rng = random.Random(rows)
        return self.prompts(longest, *(rng.randint(longest // 8, longest) for _ in range(rows - 1)))

    def models(self, name: str, window: int) -> tuple[Any, Any, Any]:
        """Unpatched, ours and native, once they agree: without sinks, ours computes what the native window does."""
        stock, window = build(name, self.device, self.tiny), self.size(window)
        peer = None if stock.config.model_type == "gpt2" else native(stock, window)
        inputs = prompts([2 * window + 37, window + 5] if peer else [window], self.device)
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        pair = patched(stock, window, self.backend, sinks=0), peer or stock
        check_agreement(*(model.generate(**inputs, **options).logits[0] for model in pair))
        return stock, patched(stock, window, self.backend), peer

    def hybrid(self, stock: Any, window: int, kv_dtype: str | None = None) -> Any:
        full = quarter_of_heads(stock.config)
        return patched(stock, self.size(window), self.backend, full_heads=full, kv_dtype=kv_dtype)

    def rounded(self, stock: Any, window: int, length: int, repeats: int) -> Case:
        inputs, figures = self.prompts(length), ("first token", "decode", "KV cache")
        models = {"hf_swa": self.hybrid(stock, window, "int4"), "unrounded": self.hybrid(stock, window)}
        trials = {name: generation(model, inputs, 33) for name, model in models.items()}
        return Case(f"25% full heads in int4, {length:,} tokens, W={window}", figures, trials, repeats, shown=figures)

    def attention_call(self, heads: tuple[int, int, int], length: int, window: int, backward: bool) -> Case:
        """One layer's call, with sinks. The timed call of ours also turns the queries for the sinks."""
        name = f"{length:,} tokens, W={window}"
        length, window, (count, groups, width) = self.size(length), self.size(window), heads
        options = {"device": self.device, "dtype": torch.float32 if self.device == "cpu" else torch.bfloat16}
        inputs = [torch.randn(1, n, length, width, **options, requires_grad=backward) for n in (count, groups, groups)]

        def ours(inv_freq: torch.Tensor | None) -> Any:
            layer = attention_layer(Pattern(window), inputs[1], self.backend, inv_freq)
            return lambda *x: layer(*x).transpose(1, 2)

        peers = {"full causal SDPA": functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)}
        if self.device == "cuda" or not backward:  # FlexAttention has no backward on the CPU
            flex, make_mask = flex_attention, create_block_mask
            if self.device == "cuda":
                flex, make_mask = torch.compile(flex, dynamic=False), torch.compile(make_mask)
            short = length if self.device == "cuda" else min(length, 1024)

            def rule(batch: Any, head: Any, i: Any, j: Any) -> Any:
                return (j <= i) & ((i - j < window) | (j < 4))

            flex = functools.partial(
                flex, block_mask=make_mask(rule, None, None, short, short, self.device), enable_gqa=True
            )
            check_agreement(ours(None)(*inputs)[:, :, :short], flex(*(x[:, :, :short] for x in inputs)))
            if self.device == "cuda":
                peers = {"FlexAttention": flex}
        figure, grad = "attention, forward" + " and backward" * backward, torch.randn_like(inputs[0])

        def trial(function: Any) -> Trial:
            work = lambda: torch.autograd.grad(function(*inputs), inputs, grad) if backward else function(*inputs)  # noqa: E731
            return call(work, figure, loops=10 if self.device == "cuda" else 1)

        contenders = {"hf_swa": ours(1e4 ** -(torch.arange(0, width, 2) / width)), **peers}
        return Case(name, (figure,), {key: trial(function) for key, function in contenders.items()}, 3, True)


def encoder_cases(bench: Bench) -> Iterator[Case]:
    stock, window = roberta(bench.device, bench.tiny), bench.size(512)
    ours, peer = patched(stock, window, sinks=1), longformer(stock, window)
    for lengths, backward in (([100] * 8, False), ([4096], False), ([2048, 1500, 700], False), ([2048], True)):
        inputs = bench.prompts(*lengths)
        real = inputs["attention_mask"].flip(1)  # Longformer pads on the right
        inputs = {"input_ids": inputs["input_ids"].flip(1).clamp(1), "attention_mask": real}
        marked = inputs | {"global_attention_mask": real.cumsum(1) <= 1 + lengths[0] // 256}
        contenders = {"hf_swa": (ours, marked), "Longformer": (peer, marked), "unpatched": (stock, inputs)}
        with torch.no_grad():
            check_agreement(*(model(**marked)[0][real.bool()] for model in (ours, peer)))
        figure = "encoder, forward" + " and backward" * backward

        def run(model: Any, given: dict, backward: bool = backward) -> None:
            with torch.set_grad_enabled(backward):
                loss = model(**given)[0].square().mean()
            if backward:
                loss.backward()

        trials = {name: call(functools.partial(run, *each), figure) for name, each in contenders.items()}
        yield Case(f"RoBERTa shape, {len(lengths)} x up to {lengths[0]:,} tokens, W=512", (figure,), trials, 2)


def against_native(name: str, ours: Any, peer: Any, inputs: dict, chunks: tuple[int, ...], new: int = 1) -> Case:
    trials = {f"native, chunks of {size}": generation(peer, inputs, new, prefill_chunk_size=size) for size in chunks}
    return Case(name, ("first token", "decode")[: 1 + (new > 1)], {"hf_swa": generation(ours, inputs, new), **trials})


def against_unpatched(name: str, ours: Any, stock: Any, inputs: dict, new: int, repeats: int = 1, *more: str) -> Case:
    trials = {"hf_swa": generation(ours, inputs, new), "unpatched": generation(stock, inputs, new)}
    return Case(name, ("first token", "decode", *more), trials, repeats)


def host_cases(bench: Bench) -> Iterator[Case]:
    """A model too small to compute, so a step's time is the host's: what bounds eager decoding on a GPU."""
    stock, inputs = build("32 tiny layers", bench.device, bench.tiny), prompts([48], bench.device)
    for name, full in (("every head windowed", {}), ("25% full heads", random_quarter(stock.config))):
        ours = patched(stock, 16, bench.backend, full_heads=full)
        case = against_unpatched(f"32 tiny layers, {name}", ours, twin(stock), inputs, 65, 2 if bench.tiny else 15)
        yield case._replace(figures=("decode",)).showing("decode")


def cpu(bench: Bench) -> Iterator[Case]:
    yield from host_cases(bench)
    stock, ours, peer = bench.models("HuggingFaceTB/SmolLM2-135M", 256)
    yield bench.attention_call((9, 3, 64), 8192, 256, backward=False)
    yield bench.attention_call((9, 3, 64), 8192, 256, backward=True)
    yield against_unpatched("20 tokens", ours, stock, bench.prompts(20), 17, 9)
    yield against_unpatched("200 tokens", ours, stock, bench.prompts(200), 17, 7).showing("first token")
    yield against_unpatched("8 ragged rows, up to 60 tokens", ours, stock, bench.ragged(8, 60), 9, 5)
    yield against_native("1,999 tokens", ours, peer, bench.prompts(1999), (512,), 65)
    case = against_native("8,192 tokens", ours, peer, bench.prompts(8192), (256, 512, 1024), 65)
    yield case._replace(repeats=2).showing("first token", "decode")
    yield against_native("32,768 tokens", ours, peer, bench.prompts(32768), (512,), 65).showing("first token")
    yield against_native("8 ragged rows, up to 1,501 tokens", ours, peer, bench.ragged(8, 1501), (128,), 17)
    yield against_native("32 ragged rows, up to 433 tokens", ours, peer, bench.ragged(32, 433), (64,), 17)
    inputs = bench.prompts(4000)
    pins = torch.arange(bench.size(4000))[None] < bench.size(200)
    case = against_native("4,000 tokens, the first 200 pinned", ours, peer, inputs, (512,), 33)
    yield case._replace(trials=case.trials | {"hf_swa": generation(ours, inputs, 33, global_attention_mask=pins)})
    hybrid = bench.hybrid(stock, 256)
    yield against_unpatched("25% full heads, 200 tokens", hybrid, stock, bench.prompts(200), 17, 7)
    name, inputs = "25% full heads, 2,048 tokens, W=128", bench.prompts(2048)
    yield against_unpatched(name, bench.hybrid(stock, 128), stock, inputs, 17, 4).showing("first token")
    case = against_unpatched("25% full heads, 8,192 tokens", hybrid, stock, bench.prompts(8192), 33, 1, "KV cache")
    yield case.showing("first token", "decode", "KV cache")
    yield bench.rounded(stock, 128, 2048, 3)
    yield bench.rounded(stock, 128, 8192, 2)
    for length, repeats in ((200, 5), (4096, 2)):
        ids = bench.prompts(length)["input_ids"]
        yield Case(
            f"{length:,} tokens",
            ("LoRA step",),
            {"hf_swa": lora_step(ours, ids), "unpatched": lora_step(stock, ids)},
            repeats,
        )
    stock, ours, _ = bench.models("openai-community/gpt2", 256)
    yield against_unpatched("GPT-2, 953 tokens", ours, stock, bench.prompts(953), 33, 3)
    _, ours, peer = bench.models("Qwen3-0.6B shape", 256)
    yield against_native("Qwen3-0.6B shape, 3,001 tokens", ours, peer, bench.prompts(3001), (512,), 17)
    stock = build("Gemma 2 shape, 4 layers", bench.device, bench.tiny)
    stock.set_attn_implementation("eager")  # the only one that soft-caps
    ours = patched(stock, bench.size(256))
    yield against_unpatched("Gemma 2 shape, 4 layers, 2,500 tokens", ours, stock, bench.prompts(2500), 17)
    yield from encoder_cases(bench)


def gpu(bench: Bench) -> Iterator[Case]:
    for window in (4096, 256):
        for backward in (False, True):
            case = bench.attention_call((32, 8, 128), 32768, window, backward)
            yield case.showing(*case.figures)
    yield from host_cases(bench)
    stock, ours, peer = bench.models("Llama-3-8B shape", 4096)
    yield against_unpatched("1,000 tokens", ours, stock, bench.prompts(1000), 9, 3)
    long = bench.prompts(131072)
    trials = {
        "hf_swa": generation(ours, long),
        "native, chunks of 2048": generation(peer, long, prefill_chunk_size=2048),
    }
    if bench.device == "cuda":
        trials["native, FlexAttention"] = generation(native(stock, 4096, "flex_attention"), long)
    yield Case("131,072 tokens", ("first token", "memory", "set-up"), trials, 1, True).showing("first token", "memory")
    trials = {"hf_swa": generation(ours, bench.prompts(2**20)), "hf_swa at 131,072 tokens": generation(ours, long)}
    yield Case("1,048,576 tokens", ("first token",), trials)
    hybrid = bench.hybrid(stock, 4096)
    case = against_unpatched("25% full heads, 131,072 tokens", hybrid, stock, long, 65, 1, "KV cache")
    yield case._replace(warm_up=True).showing("first token", "decode")
    yield bench.rounded(stock, 4096, 131072, 1)._replace(warm_up=True)
    contenders, figure = {"hf_swa": hybrid, "unpatched": stock}, "decode, for each row"
    trials = {name: fullest_batch(model, bench.prompts(32768), figure) for name, model in contenders.items()}
    yield Case("25% full heads, 32,768 tokens, the largest batch that fits", (figure,), trials).showing(figure)
    yield against_native("8 ragged rows, up to 9,001 tokens", ours, peer, bench.ragged(8, 9001), (512,), 49)
    yield against_native("32 ragged rows, up to 4,999 tokens", ours, peer, bench.ragged(32, 4999), (256,), 49)
    inputs = bench.prompts(8192)
    static = {"native, compiled": generation(peer, inputs, 65, cache_implementation="static")}
    for name, options in (("8,192 tokens", {}), ("8,192 tokens, static cache", {"cache_implementation": "static"})):
        trials = {"hf_swa": generation(ours, inputs, 65, **options), **static}
        yield Case(name, ("decode", "set-up"), trials, 1, True).showing("decode")
    stock, ours, _ = bench.models("GPT-2 shape", 256)
    yield against_unpatched("GPT-2 shape, 953 tokens", ours, stock, bench.prompts(953), 49, 2)
    _, ours, peer = bench.models("Qwen3-0.6B shape", 4096)
    yield against_native("Qwen3-0.6B shape, 30,001 tokens", ours, peer, bench.prompts(30001), (2048,), 49)._replace(
        repeats=2
    )
