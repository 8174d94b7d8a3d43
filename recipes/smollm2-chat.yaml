# Chat fine-tuning under the window, with the loss on the assistant's replies.
format_version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
window: 256
full: 0.25
objective: chat
data: HuggingFaceTB/smol-smoltalk
effort: high
steps: 500
train_length: 2048
batch_size: 8
learning_rate: 1.0e-4
