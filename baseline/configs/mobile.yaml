# A small image encoder with a caption decoder from scratch. Sized for a few thousand photos on a CPU.
model:
  name: facebook/dinov2-small
  image_size: 448
  tag_statistics: true
  decoder: {vocabulary: 2000, width: 192, layers: 2}
heads:
  tags: {}
  box: {teacher_crops: 2}
train:
  epochs: 16
  batch_size: 16
  head_learning_rate: 2.0e-3
  weight_decay: 0.05
  cache_features: true
  cached_degradations: 1
  tasks: {tags: 0.25, detect: 0.5, caption: 0.25}
  loss_weights: {detect: 0, ground: 0}  # Its decoder only writes captions.
  captions_per_image: 5
  language_every: 2  # Boxes gain from more epochs than captions can bear.
  label_smoothing: 0.1
  validate_every: 300
  checkpoint_every: 100
predict:
  batch_size: 16
  proposals: 80
  caption_tokens: 32
  no_repeat_ngram: 2
  beams: 6
  consensus: true
