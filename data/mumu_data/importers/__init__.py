"""One reader for each source format. Each returns a `Source`, which `writer.write_import` makes a split."""
