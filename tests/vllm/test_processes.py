"""With the engine and its workers in processes of their own."""

from vllm.lora.request import LoRARequest

from hf_swa import Pattern

from .engines import assert_exact, engine, generate, in_other_processes, load, prompts, save_adapter

# Every full head is in the first half of its layer, and the ranks cannot have the same.
LOPSIDED = Pattern(20, 3, {0: [0, 1], 1: [0, 1], 2: [1], 3: [0, 1]})


def slots_of(model):
    """Each layer's shard, and the heads that its slots use and have room for."""
    attention = [module for name, module in model.named_modules() if name.endswith("self_attn")]
    return [
        (each.o_proj.tp_rank, [(x.sliding_window, x.num_kv_heads, x.cache.spec.num_kv_heads) for x in each.attn.slots])
        for each in attention
    ]


def test_two_ranks_share_the_full_heads_and_take_an_adapter(checkpoint, monkeypatch, tmp_path):
    in_other_processes(monkeypatch)
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send `slots_of`
    folder = checkpoint("qwen2", LOPSIDED)
    adapted = save_adapter(load(folder), tmp_path)
    with engine(folder, tensor_parallel_size=2, enable_lora=True, max_num_batched_tokens=64) as llm:
        results = generate(llm, prompts(150, 10, 90), lora=[LoRARequest("one", 1, str(tmp_path)), None, None])
        ranks = llm.apply_model(slots_of)
    full = [sum(used for _, slots in rank for window, used, _ in slots if window is None) for rank in ranks]
    assert sorted(full) == [3, 4]
    assert {shard for shard, _ in ranks[0]} == {0, 1}
    assert any(used < room for rank in ranks for _, slots in rank for _, used, room in slots)
    assert_exact(results[:1], adapted)
    assert_exact(results[1:], load(folder))
