# The default: Florence-2-base with one LoRA for all tasks, for a GPU. docs/reference/config.md explains each key.
model:
  name: florence-community/Florence-2-base
  tag_statistics: true
heads:
  tags: {}
  box: {width: 256, embedding_width: 1024}
train:
  epochs: 1
  batch_size: 8
  accumulation: 4
  learning_rate: 1.0e-4
  smallest_crop: 0.5
  held_out_categories: 0.1
  lora: {rank: 16, alpha: 32, dropout: 0.05}
predict:
  batch_size: 16
  sequences_per_batch: 32
