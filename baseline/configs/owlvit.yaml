# A pretrained open-vocabulary detector with its own heads, a tag head, and a caption decoder from scratch.
model:
  name: google/owlvit-base-patch32
  tag_statistics: true
  decoder: {vocabulary: 2000, width: 192, layers: 2}
heads:
  box: {text_encoder: google/owlvit-base-patch32, teacher_crops: 0}  # A detector always uses its own text tower.
train:
  epochs: 8
  batch_size: 16
  learning_rate: 1.0e-4
  head_learning_rate: 2.0e-3
  weight_decay: 0.05
  lora: {rank: 0}
  cache_features: true
  cached_degradations: 1
  tasks: {tags: 0.25, detect: 0.4, caption: 0.35}
  captions_per_image: 5
  held_out_categories: 0.1
  validate_every: 300
  checkpoint_every: 100
predict:
  caption_tokens: 32
  beams: 3
