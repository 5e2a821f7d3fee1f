# Florence-2's classes at a small size, trained from scratch. It needs no download and suits the demo set.
model:
  image_size: 64
  location_bins: 32
  tag_width: 128
  scratch:
    vocabulary: 600
    vision:
      embed_dim: [16, 48, 256]
      depths: [1, 1, 1]
      num_heads: [1, 2, 4]
      num_groups: [1, 2, 4]
      patch_size: [7, 3, 3]
      patch_stride: [4, 2, 2]
      patch_padding: [3, 1, 1]
      patch_prenorm: [false, true, true]
      window_size: 4
      mlp_ratio: 2.0
      projection_dim: 128
      drop_path_rate: 0.0
      initializer_range: 0.05
    text:
      d_model: 128
      encoder_layers: 1
      decoder_layers: 2
      encoder_attention_heads: 4
      decoder_attention_heads: 4
      encoder_ffn_dim: 256
      decoder_ffn_dim: 512
      max_position_embeddings: 256
      dropout: 0.0
      init_std: 0.05
heads:
  box:
    width: 32
    embedding_width: 128
    dropout: 0
    text_encoder: spelling
    general_names: false
    teacher_crops: 0
train:
  steps: 900
  batch_size: 16
  precision: float32
  learning_rate: 1.5e-3
  head_learning_rate: 2.0e-3
  lora: {rank: 0}
  freeze_image_encoder: false
  tasks: {tags: 0.1, detect: 0.5, caption: 0.4}
  location_spread: 0.03
  validation_images: 120
  validate_every: 450
  checkpoint_every: 100
predict:
  batch_size: 32
  box_tokens: 40
  phrases_per_prompt: 4
