"""Training, packing and scoring on held-out images, and measuring what each mechanism adds."""
