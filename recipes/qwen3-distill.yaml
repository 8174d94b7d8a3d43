# Self-distillation for Qwen3 on the model's own samples.
format_version: 1
model: Qwen/Qwen3-4B
window: 1024
full: 0.25
objective: distill
effort: max
steps: 500
train_length: 4096
batch_size: 4
learning_rate: 2.0e-4
dtype: bfloat16
