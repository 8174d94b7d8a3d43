# Self-distillation for Llama 3.x 8B on long books, meant for 80 GB GPUs.
format_version: 1
model: meta-llama/Llama-3.1-8B-Instruct
window: 4096
full: 0.25
objective: distill
data: emozilla/pg19
effort: max
steps: 500
train_length: 16384
batch_size: 8
learning_rate: 2.0e-4
dtype: bfloat16
