# Self-distillation for GPT-2, within its 1,024 positions.
format_version: 1
model: openai-community/gpt2
window: 128
full: 0.25
objective: distill
calibration_steps: 60
steps: 60
train_length: 1024
