# Self-distillation on the model's own samples. Small enough for a laptop's CPU.
format_version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
window: 128
full: 0.25
objective: distill
effort: high
train_length: 1024
