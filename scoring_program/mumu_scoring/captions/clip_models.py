"""Image-text models."""

ImageTextModel = load_model = None
