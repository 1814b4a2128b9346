path: null  # your sentences: a table with `text` and `label` columns
tokenizer:
  repo: ${model.repo}
  revision: ${model.revision}
  path: vocab.txt
  max_length: 128
