path: examples/sentences.txt
tokenizer:
  repo: ${model.repo}
  revision: ${model.revision}
  max_length: 128
