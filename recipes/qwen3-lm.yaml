# Continued language modelling under the window, on packed web text.
format_version: 1
model: Qwen/Qwen3-1.7B-Base
window: 1024
full: 0.25
objective: lm
data: HuggingFaceFW/fineweb-edu
data_config: sample-10BT
effort: max
steps: 1000
train_length: 8192
batch_size: 8
learning_rate: 1.0e-4
dtype: bfloat16
