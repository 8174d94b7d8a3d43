# lm-eval's lambada_openai, read from lambada-test.jsonl in the current folder instead of the Hub.
task: lambada_local
dataset_path: json
dataset_kwargs:
  data_files:
    test: lambada-test.jsonl
test_split: test
output_type: loglikelihood
doc_to_text: "{{text.rpartition(' ')[0]}}"
doc_to_target: " {{text.rpartition(' ')[2]}}"
target_delimiter: ""
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
