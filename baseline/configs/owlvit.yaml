# A pretrained open-vocabulary detector with its own heads, a tag head, and a caption decoder from scratch.
model:
  name: google/owlvit-base-patch32
  tag_statistics: true
  decoder: {vocabulary: 2000, width: 192, layers: 2}
heads:
  tags: {}
  box: {text_encoder: google/owlvit-base-patch32, teacher_crops: 0}  # A detector always uses its own text tower.
train:
  epochs: 9
  batch_size: 24
  learning_rate: 5.0e-4
  head_learning_rate: 2.0e-3
  weight_decay: 0.05
  lora: {rank: 0}
  cache_features: true
  cached_degradations: 1
  tasks: {tags: 0.28, detect: 0.4, caption: 0.32}
  captions_per_image: 5
  label_smoothing: 0.1
  held_out_categories: 0.1
  validate_every: 300
  checkpoint_every: 100
predict:
  caption_tokens: 32
  no_repeat_ngram: 2
  beams: 6
  consensus: true
  head_nms_iou: 0.6
