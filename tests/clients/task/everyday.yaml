# Model-written questions. They compare two backends, and say nothing about a model's quality.
task: everyday
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/task/everyday.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: context
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
