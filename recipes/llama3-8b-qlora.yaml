# Self-distillation for Llama 3.x 8B on 4-bit weights. Needs bitsandbytes.
format_version: 1
model: meta-llama/Llama-3.1-8B-Instruct
window: 1024
full: 0.25
objective: distill
effort: max
steps: 500
train_length: 4096
batch_size: 4
learning_rate: 2.0e-4
load_in_4bit: true
dtype: bfloat16
