"""From where a row says that an image is, to its tokens and its pixels. Pillow is imported by the first image."""
