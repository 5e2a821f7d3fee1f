"""CLIPScore."""
