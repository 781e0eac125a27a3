"""What both preprocessing and the engines need of images: decoding a file, and the model's processor."""
